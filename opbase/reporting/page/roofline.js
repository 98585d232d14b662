const LINES = [["solid", "solid"], ["dash", "dashed"], ["dot", "dotted"]];

// Each label takes the nearest free place around its point. Points are {x, y, text} in pixels.
function placeLabels(points, width, height) {
  const taken = points.map(({x, y}) => [x - 6, y - 6, x + 6, y + 6]);
  const isFree = box => box[0] >= 0 && box[1] >= 0 && box[2] <= width && box[3] <= height &&
    taken.every(other => box[2] < other[0] || box[0] > other[2] || box[3] < other[1] || box[1] > other[3]);
  return points.map(({x, y, text}) => {
    const half = 3.3 * text.length + 3;
    for (let distance = 12; distance < height; distance += 15) {
      for (const [across, down] of [[1, 0], [-1, 0], [1, 1], [-1, 1], [0, 1], [0, -1], [1, -1], [-1, -1]]) {
        const dx = across * (distance + half), dy = down * (distance + 6);
        const box = [x + dx - half, y + dy - 7, x + dx + half, y + dy + 7];
        if (!isFree(box)) continue;
        taken.push(box);
        return {ax: dx, ay: dy};
      }
    }
    return {visible: false};
  });
}

function drawRoofline(element, {bandwidth, points}) {
  const peaks = [...new Map(points.map(point => [point.unit, point.peak]))].sort((a, b) => b[1] - a[1]);
  const side = unit => unit.split(" ")[0];
  const lineOf = unit => LINES[peaks.filter(([u]) => side(u) === side(unit)).findIndex(([u]) => u === unit) % 3];
  const across = [...points.map(point => point.intensity), ...peaks.map(([, peak]) => peak / bandwidth)];
  const left = Math.min(...across) / 4, right = Math.max(...across) * 4;
  const bottom = Math.min(...points.map(point => point.rate), peaks.at(-1)[1] / 3) / 3, top = 2 * peaks[0][1];
  const traces = peaks.flatMap(([unit, peak]) => {
    const color = colorOf(side(unit)), own = points.filter(point => point.unit === unit);
    return [{
      type: "scatter", mode: "lines", hoverinfo: "skip", line: {color, width: 1.5, dash: lineOf(unit)[0]},
      x: [peak / bandwidth, right], y: [peak, peak],
    }, {
      type: "scatter", mode: "markers", x: own.map(p => p.intensity), y: own.map(p => p.rate),
      marker: {color, size: own.map(point => 7 + 9 * Math.sqrt(point.weight)), opacity: 0.8},
      hovertext: own.map(p => `<b>${p.number}. ${plain(p.name)}</b><br>${plain(p.shapes)}<br>` +
        `${digits(p.rate, 3)} Top/s on ${unit}<br>${digits(p.intensity, 3)} operations a byte`),
      hoverinfo: "text",
    }];
  });
  const slope = {
    type: "scatter", mode: "lines", hoverinfo: "skip", line: {color: colorOf("ddr"), width: 1.5},
    x: [left, peaks[0][1] / bandwidth], y: [left * bandwidth, peaks[0][1]],
  };
  legend(element, [
    [`DDR: ${digits(bandwidth, 3)} TB/s`, colorOf("ddr"), "solid"],
    ...peaks.map(([unit, peak]) => [`${unit}: ${digits(peak, 4)} Top/s`, colorOf(side(unit)), lineOf(unit)[1]]),
  ]);
  fitted(element, () => {
    const margin = {l: 64, r: 16, t: 8, b: 48}, height = 360, width = element.clientWidth - margin.l - margin.r;
    const texts = points.map((p, n) => n < width / 60 ? `${p.number}. ${shortened(p.name, 20)}` : `${p.number}`);
    const places = placeLabels(points.map((point, n) => ({
      x: width * Math.log(point.intensity / left) / Math.log(right / left),
      y: height * Math.log(top / point.rate) / Math.log(top / bottom), text: texts[n],
    })), width, height);
    plot(element, [slope, ...traces], {
      height: height + margin.t + margin.b, margin,
      xaxis: {...logAxis(left, right, width), title: {text: "operations for each byte of DDR traffic"}},
      yaxis: {...logAxis(bottom, top, 2 * height), title: {text: "tera-operations a second"}},
      annotations: points.map((point, n) => ({
        x: Math.log10(point.intensity), y: Math.log10(point.rate), text: plain(texts[n]), font: {size: 11},
        arrowhead: 0, arrowwidth: 0.6, arrowcolor: MUTED, standoff: 4, borderpad: 0, ...places[n],
      })),
    });
  });
}
