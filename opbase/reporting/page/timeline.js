"use strict";
const DATA = JSON.parse(document.getElementById("data").textContent);
const INK = "#1f2937", MUTED = "#6b7280", RULE = "#e5e7eb";
const MARGIN = {l: 190, r: 20, t: 8, b: 30};
const CONFIG = {responsive: true, displayModeBar: false, doubleClick: false, showTips: false};
const ROW_PIXELS = 24, BUCKET_PIXELS = 4, MAX_BARS = 400;

// Plotly reads a little HTML in every label.
const plain = text => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const colorOf = category => DATA.colors[category] ?? DATA.colors.host;
const timeUnit = us => us >= 2e6 ? ["s", 1e6] : us >= 2e3 ? ["ms", 1e3] : ["µs", 1];

function timeText(us) {
  const [unit, scale] = timeUnit(us);
  return `${+(us / scale).toPrecision(4)} ${unit}`;
}

function layoutWith(more) {
  const font = {family: getComputedStyle(document.body).fontFamily, size: 12, color: INK};
  return {font, margin: MARGIN, showlegend: false, hoverlabel: {align: "left"}, ...more};
}

function timeAxis(endUs, [from, to] = [0, endUs]) {
  const [unit, scale] = timeUnit(endUs);
  return {
    range: [from / scale, to / scale], ticksuffix: ` ${unit}`, tickformat: ".9~r", gridcolor: RULE,
    zeroline: false, tickfont: {color: MUTED},
  };
}

// The bars of one track between two times. Where slices crowd, those in one bucket become one.
function visibleBars(slices, from, to, bucket) {
  const inside = slices.filter(([start, length]) => start < to && start + length > from);
  const bars = [];
  for (const [start, length, label, count = 1, share = 1] of inside) {
    const key = inside.length > MAX_BARS && length < bucket ? Math.floor(start / bucket) : NaN;
    if (bars.at(-1)?.key !== key) bars.push({key, start, end: start, count: 0, busy: 0, longest: -1});
    const bar = bars.at(-1);
    bar.end = Math.max(bar.end, start + length);
    bar.count += count;
    bar.busy += length * share;
    if (length > bar.longest) Object.assign(bar, {longest: length, label});
  }
  return bars;
}

// One pipe's slices in every launch in view. A launch too narrow to read is a single aggregate.
function pipeSlices(kernels, pipe, from, to, bucket) {
  const slices = kernels.filter(kernel => pipe in kernel.tracks).flatMap(kernel => {
    const own = kernel.tracks[pipe], launch = kernel.launch_us;
    const first = own[0][0], length = own.at(-1)[0] + own.at(-1)[1] - first;
    const busy = own.reduce((sum, slice) => sum + slice[1], 0) / length;
    const whole = [[first, length, own[0][2], own.length, busy]];
    const end = first + length;
    const rest = kernel.rest === null ? [] : [[end, kernel.duration_us - end, kernel.rest]];
    const inView = kernel.launches.filter(([start, duration]) => start < to && start + duration > from);
    return inView.flatMap(([start, duration]) => {
      // Sharing the chip stretches the instructions, but not the launch.
      const stretch = (duration - launch) / (kernel.duration_us - launch);
      return (length > 16 * bucket ? own : whole).concat(rest).map(([at, took, ...more]) =>
        [start + launch + (at - launch) * stretch, took * stretch, ...more]);
    });
  });
  return slices.sort((a, b) => a[0] - b[0]);
}

function describe(bar, pixelUs) {
  const [name, category, details] = DATA.labels[bar.label];
  const length = bar.end - bar.start, share = Math.min(bar.busy / length, 1), alone = bar.count === 1;
  const what = alone ? plain(name) : `${bar.count} slices, ${Math.round(100 * share)}% busy`;
  const when = `${timeText(length)}, from ${timeText(bar.start)}`;
  return {
    hover: [`<b>${what}</b>`, when, alone && plain(details)].filter(Boolean).join("<br>"),
    text: alone && length / pixelUs > 7 * name.length + 12 ? plain(name) : "",
    ink: ["wait", "range"].includes(category) ? MUTED : "white",
    color: colorOf(category),
    opacity: alone ? 1 : 0.25 + 0.75 * share,
    length: alone && length > 3 * pixelUs ? length - pixelUs : Math.max(length, pixelUs),
  };
}

// Rows of tracks, with a gap and a heading where the section changes.
function placeRows(tracks) {
  let y = -1.5;
  return tracks.map((track, n) => {
    const first = track.section !== tracks[n - 1]?.section;
    y += first ? 1.5 : 1;
    return {...track, y, first};
  });
}

function barTrace(rows, from, to, pixelUs, scale) {
  const bucket = BUCKET_PIXELS * pixelUs;
  const slicesOf = row => row.kernels ? pipeSlices(row.kernels, row.name, from, to, bucket) : row.slices;
  const bars = rows.flatMap(row =>
    visibleBars(slicesOf(row), from, to, bucket).map(bar => {
      // Clipped to the view, so that a long bar keeps its label in sight.
      const start = Math.max(bar.start, from), look = describe(bar, pixelUs);
      return {...look, y: row.y, start, length: Math.min(bar.start + look.length, to) - start};
    }));
  const column = name => bars.map(bar => bar[name]);
  return {
    type: "bar", orientation: "h", width: 0.76, y: column("y"),
    base: bars.map(bar => bar.start / scale), x: bars.map(bar => bar.length / scale),
    marker: {color: column("color"), opacity: column("opacity"), line: {width: 0}},
    text: column("text"), textposition: "inside", insidetextanchor: "middle", textangle: 0,
    textfont: {size: 11, color: column("ink")}, hovertext: column("hover"), hoverinfo: "text",
  };
}

// Draws a timeline, and returns the function that zooms it. Each zoom redraws at the new detail.
function timeline(element, tracks, endUs, onZoom = () => {}) {
  const rows = placeRows(tracks), scale = timeUnit(endUs)[1], last = rows.at(-1)?.y ?? 0;
  const headings = rows.filter(row => row.first).map(row => ({
    text: `<b>${plain(row.section)}</b>`, xref: "paper", x: 0, xshift: -MARGIN.l, xanchor: "left",
    y: row.y, showarrow: false,
  }));
  function zoom([from, to] = [0, endUs]) {
    const pixelUs = (to - from) / (element.clientWidth - MARGIN.l - MARGIN.r);
    Plotly.react(element, [barTrace(rows, from, to, pixelUs, scale)], layoutWith({
      height: (last + 1.2) * ROW_PIXELS + MARGIN.t + MARGIN.b, hovermode: "closest",
      annotations: headings, barmode: "overlay", xaxis: timeAxis(endUs, [from, to]),
      yaxis: {
        range: [last + 0.6, -0.6], fixedrange: true, showgrid: false, zeroline: false, ticksuffix: " ",
        tickvals: rows.map(row => row.y), ticktext: rows.map(row => `${plain(row.name)} `),
      },
    }), CONFIG);
    onZoom([from, to]);
  }
  zoom();
  element.on("plotly_relayout", () => zoom(element.layout.xaxis.range.map(at => at * scale)));
  element.on("plotly_doubleclick", () => zoom());
  return zoom;
}
