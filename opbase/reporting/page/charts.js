// The charts of an Overview. A series is {name, color, x, y, labels}.

// An axis whose title ends in "(us)" takes the unit that suits its largest value.
function axisOf(title, values) {
  const largest = values.reduce((a, b) => Math.max(a, b), 0);
  if (!title.endsWith("(us)")) return {title, scale: 1, text: value => digits(value, 4)};
  const [unit, scale] = timeUnit(largest);
  return {title: title.replace("(us)", `(${unit})`), scale, text: timeText};
}

function drawBars(element, {series, y_title}) {
  const names = [...new Set(series.flatMap(each => each.x))];
  const totals = names.map(name => series.reduce((sum, each) => sum + (each.y[each.x.indexOf(name)] ?? 0), 0));
  const axis = axisOf(y_title, totals);
  const traces = series.map(({name, color, x, y}) => ({
    type: "bar", orientation: "h", width: 0.45, marker: {color, line: {color: "white", width: 0.5}},
    y: x.map(row => names.indexOf(row)), x: y.map(value => value / axis.scale),
    hovertext: y.map(value => `${plain(name)}: ${axis.text(value)}`), hoverinfo: "text",
  }));
  fitted(element, () => plot(element, traces, {
    barmode: "stack", height: 48 + 44 * names.length, margin: {l: 8, r: 26, t: 0, b: 48},
    xaxis: {title: {text: plain(axis.title)}, gridcolor: RULE, fixedrange: true, zeroline: false, tickangle: 0},
    yaxis: {range: [names.length - 0.6, -0.7], visible: false, fixedrange: true},
    annotations: names.map((name, row) => ({
      text: plain(String(name)), x: 0, xanchor: "left", y: row - 0.42, showarrow: false, borderpad: 0,
    })),
  }));
}

function drawPoints(element, chart) {
  const {series, style, logarithmic, diagonal} = chart;
  const valuesOf = side => series.flatMap(each => diagonal ? each.x.concat(each.y) : each[side]);
  const [across, up] = ["x", "y"].map(side => axisOf(chart[`${side}_title`], valuesOf(side)));
  const traces = series.map(({name, color, x, y, labels}) => ({
    type: "scatter", mode: style === "lines" ? (x.length > 40 ? "lines" : "lines+markers") : "markers",
    x: x.map(value => value / across.scale), y: y.map(value => value / up.scale),
    line: {color, width: 2}, marker: {color, size: x.length > 1 ? 7 : 13, opacity: 0.7}, hoverinfo: "text",
    hovertext: x.map((value, n) => [
      `<b>${plain(labels[n] ?? name)}</b>`,
      ...[[across, value], [up, y[n]]].map(([{title, text}, at]) => `${plain(title.replace(/ \((us|ms|s)\)$/, ""))}: ${text(at)}`),
    ].join("<br>")),
  })).reverse();  // so that the first series lies on top
  function layoutOf(side, {title, scale}, pixels) {
    const values = valuesOf(side).filter(value => value > 0).map(value => value / scale).sort((a, b) => a - b);
    const scaled = logarithmic && values.length
      ? logAxis(values[0] / 1.4, values.at(-1) * 1.4, pixels)
      : {rangemode: "tozero", gridcolor: RULE, zerolinecolor: RULE, fixedrange: true, tickangle: 0};
    return {...scaled, title: {text: plain(title)}};
  }
  if (diagonal) {
    const ends = [Math.min, Math.max].map(pick => valuesOf("x").filter(Boolean).reduce((a, b) => pick(a, b)) / across.scale);
    traces.unshift({type: "scatter", mode: "lines", x: ends, y: ends, line: {color: MUTED, width: 1}, hoverinfo: "skip"});
  }
  fitted(element, () => plot(element, traces, {
    height: diagonal ? 460 : 320, margin: {l: 64, r: 16, t: 8, b: 48},
    xaxis: layoutOf("x", across, element.clientWidth - 80), yaxis: layoutOf("y", up, 500),
  }));
}

function drawChart(element, chart) {
  legend(element, chart.series.map(({name, color}) => [name, color]));
  (chart.style === "bars" ? drawBars : drawPoints)(element, chart);
}
