function drawCritical(element, variants) {
  const endUs = Math.max(...variants.map(variant => variant.time_us)), scale = timeUnit(endUs)[1];
  const bounds = [...new Set(variants.flatMap(variant => Object.keys(variant.critical_us)))];
  const rows = variants.map((_, n) => n);
  const traces = bounds.map(bound => {
    const times = variants.map(variant => variant.critical_us[bound] ?? 0);
    return {
      type: "bar", orientation: "h", name: bound, y: rows, x: times.map(time => time / scale),
      marker: {color: DATA.boundColors[bound] ?? DATA.colors.host, line: {color: "white", width: 1}},
      hovertext: times.map(time => `${bound}: ${timeText(time)}`), hoverinfo: "text",
    };
  });
  Plotly.newPlot(element, traces, layoutWith({
    barmode: "stack", height: 70 + 32 * rows.length, margin: {...MARGIN, t: 36}, showlegend: true,
    legend: {orientation: "h", y: 1, yanchor: "bottom", x: 0, traceorder: "normal"},
    xaxis: {...timeAxis(endUs), fixedrange: true},
    yaxis: {
      autorange: "reversed", fixedrange: true, tickvals: rows,
      ticktext: variants.map(variant => `${plain(variant.name)} `),
    },
  }), CONFIG);
}

function drawCompared(element, variants) {
  const tracks = variants.flatMap(variant => variant.tracks
    .filter(track => track.section === "Engines" || track.name === "host")
    .map(track => ({...track, section: variant.name.slice(0, 14)})));
  timeline(element, tracks, Math.max(...variants.map(variant => variant.time_us)) || 1);
}

function drawResources(element, variant, range) {
  const endUs = variant.time_us || 1, scale = timeUnit(endUs)[1];
  const [times, live, reserved] = variant.memory, count = variant.utilization.length + 1;
  const area = (row, color, more) => ({
    type: "scatter", mode: "lines", line: {shape: "hv", width: 0, color}, fill: "tozeroy",
    fillcolor: color, yaxis: `y${row ? row + 1 : ""}`, ...more,
  });
  const traces = variant.utilization.map(({key, name, percent}, row) => area(row, colorOf(key), {
    name, x0: 0, dx: endUs / percent.length / scale, y: [...percent, percent.at(-1)],
    hovertemplate: "%{y}%",
  }));
  for (const [name, sizes, color] of [["in the pool", reserved, "#d5d9e0"], ["live", live, "#69717d"]]) {
    traces.push(area(count - 1, color, {
      name, x: times.map(time => time / scale), y: sizes.map(size => size / 2 ** 20),
      hovertemplate: "%{y:,.1f} MiB",
    }));
  }
  const layout = layoutWith({
    height: 54 * count + 40, hovermode: "x", plot_bgcolor: "#f6f7f9", annotations: [],
    xaxis: {...timeAxis(endUs, range), fixedrange: true, anchor: `y${count > 1 ? count : ""}`, showgrid: false},
  });
  const peak = Math.max(...live) / 2 ** 20;
  [...variant.utilization.map(series => series.name), "memory"].forEach((name, row) => {
    const top = 1 - row / count, bottom = top - 0.8 / count;
    const scaled = row < count - 1
      ? {range: [0, 100], tickvals: [100], ticksuffix: "% "}
      : {rangemode: "tozero", tickvals: [peak], ticktext: [`${+peak.toPrecision(4)} MiB `]};
    layout[`yaxis${row ? row + 1 : ""}`] = {
      domain: [bottom, top], fixedrange: true, showgrid: false, zeroline: false,
      tickfont: {size: 10, color: MUTED}, ...scaled,
    };
    layout.annotations.push({
      text: name, xref: "paper", yref: "paper", x: 0, xshift: -70, xanchor: "right",
      y: (top + bottom) / 2, yanchor: "middle", showarrow: false,
    });
  });
  Plotly.react(element, traces, layout, CONFIG);
}

function drawRoofline(element, {bandwidth, points}) {
  if (!points.length) return;
  const peaks = new Map(points.map(point => [point.unit, point.peak]));
  const marks = [...points.map(p => p.intensity), ...[...peaks.values()].map(peak => peak / bandwidth)];
  const left = Math.min(...marks) / 8, right = Math.max(...marks) * 8;
  const traces = [...peaks].flatMap(([unit, peak], n) => {
    const color = colorOf(unit.split(" ")[0]), own = points.filter(point => point.unit === unit);
    return [{
      type: "scatter", mode: "lines", name: `${unit}: ${+peak.toPrecision(4)} Top/s`, hoverinfo: "skip",
      x: [left, peak / bandwidth, right], y: [left * bandwidth, peak, peak],
      line: {color, width: 1.5, dash: ["solid", "dash", "dot", "dashdot"][n % 4]},
    }, {
      type: "scatter", mode: "markers+text", showlegend: false, textposition: "bottom right",
      x: own.map(point => point.intensity), y: own.map(point => point.rate),
      text: own.map(point => points.indexOf(point) < 3 ? plain(point.name.split(" ")[0]) : ""),
      marker: {color, size: own.map(point => 7 + 11 * Math.sqrt(point.weight)), opacity: 0.8},
      hovertext: own.map(p => `${plain(p.name)}<br>${+p.rate.toPrecision(3)} Top/s`), hoverinfo: "text",
    }];
  });
  const axis = text => ({type: "log", title: {text}, gridcolor: RULE, dtick: 1, tickformat: ",~r"});
  Plotly.newPlot(element, traces, layoutWith({
    height: 400, margin: {l: 70, r: 20, t: 8, b: 50}, showlegend: true,
    legend: {x: 1, xanchor: "right", y: 0.03},
    xaxis: axis(`operations for each byte of DDR traffic (the slope is ${+bandwidth.toPrecision(3)} TB/s)`),
    yaxis: axis("tera-operations a second"),
  }), {...CONFIG, doubleClick: "reset"});
}

function drawVariant(article, variant) {
  const part = selector => article.querySelector(selector);
  const follow = range => drawResources(part(".resources"), variant, range);
  const tracks = variant.tracks.map(t => t.section === "Core 0" ? {...t, kernels: variant.pipes} : t);
  const zoom = timeline(part(".timeline"), tracks, variant.time_us || 1, follow);
  const choice = part("select");
  for (const {name} of variant.zooms) choice.add(new Option(`the pipes of ${name}`));
  choice.onchange = () => zoom(variant.zooms[choice.selectedIndex - 1]?.range);
  if (part(".roofline")) drawRoofline(part(".roofline"), variant.roofline);
  article.dataset.drawn = "yes";
}

function showChosenVariant() {
  const links = [...document.querySelectorAll("nav a")];
  const chosen = Math.max(links.findIndex(link => link.hash === location.hash), 0);
  document.querySelectorAll("article").forEach((article, n) => {
    article.hidden = n !== chosen;
    links[n].classList.toggle("current", n === chosen);
    if (n === chosen && !article.dataset.drawn) drawVariant(article, DATA.variants[n]);
  });
}

drawCritical(document.getElementById("critical"), DATA.variants);
if (DATA.variants.length > 1) drawCompared(document.getElementById("compared"), DATA.variants);
addEventListener("hashchange", showChosenVariant);
showChosenVariant();
