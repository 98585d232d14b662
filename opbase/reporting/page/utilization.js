// The mean share of each resource in equal steps of the range, from the slices of the timeline.
function meanShares(tracks, [from, to], steps) {
  const width = (to - from) / steps, shares = {};
  for (const slice of tracks.flatMap(track => track.slices.filter(overlaps([from, to])))) {
    const [start, length] = slice, end = Math.min(start + length, to);
    const uses = slice[5] ?? (labelOf(slice).category === "host" ? {host: length} : labelOf(slice).uses);
    for (let n = Math.max(Math.floor((start - from) / width), 0); n < steps && from + n * width < end; n++) {
      const inside = Math.min(end, from + (n + 1) * width) - Math.max(start, from + n * width);
      for (const resource in uses) {
        (shares[resource] ??= Array(steps).fill(0))[n] += uses[resource] / length * inside / width;
      }
    }
  }
  return shares;
}

function drawUtilization(element, view, zoom) {
  const tracks = [...view.engines, ...view.streams.filter(track => track.name === "host")];
  const [times, live, reserved] = view.memory, rows = view.resources.length + 1;
  const axisOf = row => row ? row + 1 : "";
  const area = (row, color, more) => ({
    type: "scatter", mode: "lines", line: {shape: "hv", width: 0, color}, fill: "tozeroy",
    fillcolor: color, yaxis: `y${axisOf(row)}`, ...more,
  });
  const memory = (name, sizes) => area(rows - 1, colorOf(name), {
    name, x: times.map(time => time / TIME_SCALE), y: sizes, hoverinfo: "text",
    hovertext: sizes.map(size => `${name}: ${sizeText(size)}`),
  });
  legend(element, [["memory in use", colorOf("live")], ["held by the pool", colorOf("pool")]]);
  zoom.drives(element, () => {
    const margin = margins(element), [from, to] = zoom.range;
    const steps = Math.round((element.clientWidth - margin.l - margin.r) / 2);
    const shares = meanShares(tracks, zoom.range, steps), notes = [];
    const traces = view.resources.map(([key, name], row) => {
      const percents = (shares[key] ?? Array(steps).fill(0)).map(share => 100 * share);
      notes.push(`${name}<br><b>${(percents.reduce((a, b) => a + b) / steps).toFixed(1)}%</b>`);
      return area(row, colorOf(key), {
        name, x0: from / TIME_SCALE, dx: (to - from) / steps / TIME_SCALE,
        y: [...percents, percents.at(-1)], hovertemplate: `${name}: %{y:.1f}%<extra></extra>`,
      });
    });
    const inView = live.filter((_, n) => times[n] <= to && (times[n + 1] ?? Infinity) >= from);
    notes.push(`memory<br><b>${sizeText(Math.max(0, ...inView))}</b>`);
    const layout = {
      height: 50 * rows + margin.t + margin.b, hovermode: "x", plot_bgcolor: BAND, annotations: [],
      xaxis: {...timeAxis(element, zoom.range), anchor: `y${axisOf(rows - 1)}`, showgrid: false},
    };
    notes.forEach((text, row) => {
      const top = 1 - row / rows, bottom = top - 0.84 / rows;
      layout[`yaxis${axisOf(row)}`] = {
        domain: [bottom, top], fixedrange: true, showgrid: false, zeroline: false, showticklabels: false,
        range: [0, row < rows - 1 ? 100 : Math.max(1, ...reserved, ...live)],
      };
      layout.annotations.push({
        text, xref: "paper", yref: "paper", x: 0, xshift: -6, xanchor: "right", align: "right",
        y: (top + bottom) / 2, yanchor: "middle", showarrow: false,
      });
    });
    plot(element, [...traces, memory("pool", reserved), memory("live", live)], layout);
  });
}
