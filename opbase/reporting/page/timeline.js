// A slice is [start, length, label]. One that stands for several adds [count, busy share].
const ROW_PIXELS = 22, BAR = 0.76, BUCKET_PIXELS = 3, SHADED_PIXELS = 8, PIPES_PIXELS = 40, DENSE = 0.1;

const labelOf = slice => DATA.labels[slice[2]];
const overlaps = ([from, to]) => ([start, length]) => start < to && start + length > from;

// One pipe's slices in every launch in view. Where a launch is narrow or cut short, its means stand in.
function pipeSlices(kernels, pipe, range, pixelUs) {
  return kernels.filter(kernel => pipe in kernel.pipes).flatMap(kernel => {
    const {slices, means} = kernel.pipes[pipe], {launch_us: launch, duration_us: alone} = kernel;
    const meansFrom = at => at < alone ? means.map(([label, share]) => [at, alone - at, label, 0, share]) : [];
    return kernel.launches.filter(overlaps(range)).flatMap(([start, duration]) => {
      const isWide = duration > PIPES_PIXELS * pixelUs;
      // Sharing the chip stretches the instructions, but not the launch.
      const stretch = (duration - launch) / (alone - launch);
      return (isWide ? slices.concat(meansFrom(kernel.until_us)) : meansFrom(launch)).map(
        ([at, took, ...more]) => [start + launch + (at - launch) * stretch, took * stretch, ...more]);
    });
  });
}

// The inked area of a row is its busy time: slices too narrow to draw go into buckets, filled that high.
function rowBars(slices, [from, to], pixelUs) {
  const width = BUCKET_PIXELS * pixelUs, buckets = new Map(), bars = [];
  const inView = slices.filter(overlaps([from, to])), total = some => some.reduce((sum, s) => sum + s[1], 0);
  // Thin bars would hide the buckets between them.
  const isDense = total(inView.filter(slice => slice[1] < 2 * pixelUs)) > DENSE * total(inView);
  for (const slice of inView) {
    const [at, length, , count = 1, share = 1] = slice;
    const start = Math.max(at, from), end = Math.min(at + length, to);
    if (count === 1 && end - start >= (isDense ? 2 * width : 2 * pixelUs)) {
      // Neighbours that touch differ in shade, since a gap would misstate the idle time.
      const before = bars.at(-1), {category} = labelOf(slice);
      const touches = before?.category === category && start - before.end < pixelUs;
      const isPale = touches && !before.isPale && end - start > SHADED_PIXELS * pixelUs;
      bars.push({start, end, floor: 0, share: 1, slice, isPale, category});
      continue;
    }
    for (let n = Math.floor((start - from) / width); from + n * width < end; n++) {
      const inside = Math.min(end, from + (n + 1) * width) - Math.max(start, from + n * width);
      if (!buckets.has(n)) buckets.set(n, {});
      const part = buckets.get(n)[labelOf(slice).category] ??= {share: 0, slices: 0, slice};
      part.share += share * inside / width;
      part.slices += 1;
    }
  }
  return [...bars, ...bucketBars(buckets, from, width)];
}

function bucketBars(buckets, from, width) {
  const bars = [], latest = {}, isIdle = category => ["wait", "stall"].includes(category);
  for (const [n, parts] of [...buckets].sort((a, b) => a[0] - b[0])) {
    let floor = 0;
    for (const category of Object.keys(parts).sort((a, b) => isIdle(a) - isIdle(b) || a.localeCompare(b))) {
      const {slices, slice} = parts[category], share = Math.min(parts[category].share, 1 - floor);
      const bar = {start: from + n * width, end: from + (n + 1) * width, n, floor, share, category};
      const before = latest[category], isAlike = key => Math.abs(before[key] - bar[key]) < 1e-3;
      if (before?.n === n - 1 && isAlike("share") && isAlike("floor")) {
        Object.assign(before, {end: bar.end, n, isMany: before.isMany || before.slice !== slice});
      } else if (share > 1e-6) {
        bars.push(latest[category] = {...bar, slice, isBucket: true, isMany: slices > 1});
      }
      floor += share;
    }
  }
  return bars;
}

function hoverText(bar, row) {
  const [start, length, , count = 1] = bar.slice, {name, details} = labelOf(bar.slice);
  const lines = count === 1 && !bar.isMany
    ? [name, `${timeText(length)}, from ${timeText(start, 6)}`, ...details]
    : [DATA.categories[bar.category], `${digits(100 * bar.share, 2)}% of the time here`, ...count ? [] : details];
  return [`<b>${plain(lines[0])}</b>`, ...[...lines.slice(1), `on ${row.name}`].map(plain)].join("<br>");
}

function barTrace(rows, range, pixelUs) {
  const bars = rows.flatMap(row => {
    const slices = row.kernels ? pipeSlices(row.kernels, row.name, range, pixelUs) : row.slices;
    return rowBars(slices, range, pixelUs).map(bar => ({...bar, row}));
  });
  // Rare work keeps half a pixel of height. Plotly would widen thin bars of an opaque colour.
  const height = bar => Math.max(BAR * bar.share, 0.5 / ROW_PIXELS), name = bar => labelOf(bar.slice).name;
  const color = bar => colorOf(bar.category) + (bar.isPale ? "c0" : "fe");
  const hasRoom = bar => !bar.isBucket && (bar.end - bar.start) / pixelUs > 7 * name(bar).length + 12;
  const isLight = bar => ["wait", "range", "stall"].includes(bar.category);
  return {
    type: "bar", orientation: "h", width: bars.map(height), customdata: bars.map(bar => bar.category),
    y: bars.map(bar => bar.row.y + BAR / 2 - BAR * bar.floor - height(bar) / 2),
    base: bars.map(bar => bar.start / TIME_SCALE), x: bars.map(bar => (bar.end - bar.start) / TIME_SCALE),
    marker: {color: bars.map(color), line: {width: 0}},
    text: bars.map(bar => hasRoom(bar) ? plain(name(bar)) : ""), textposition: "inside", textangle: 0, constraintext: "none",
    insidetextanchor: "middle", textfont: {size: 11, color: bars.map(bar => isLight(bar) ? INK : "white")},
    hovertext: bars.map(bar => hoverText(bar, bar.row)), hoverinfo: "text",
  };
}

// Each section is {name, tracks}, and has a row of its own for its name.
function drawTimeline(element, sections, zoom) {
  let y = -1;
  const shown = sections.filter(section => section.tracks.length).map(({name, tracks}) =>
    ({name, y: y += 1.15, rows: tracks.map(track => ({...track, y: ++y}))}));
  const rows = shown.flatMap(section => section.rows);
  zoom.drives(element, () => {
    const margin = margins(element), [from, to] = zoom.range;
    const trace = barTrace(rows, zoom.range, (to - from) / (element.clientWidth - margin.l - margin.r));
    const used = Object.entries(DATA.categories).filter(([category]) => trace.customdata.includes(category));
    legend(element, used.map(([category, name]) => [name, colorOf(category)]));
    plot(element, [trace], {
      height: Math.max(y + 1, 1) * ROW_PIXELS + margin.t + margin.b, barmode: "overlay",
      annotations: shown.map(section => ({
        text: `<b>${plain(section.name)}</b>`, xref: "paper", x: 0, xshift: -margin.l, xanchor: "left",
        y: section.y, showarrow: false, bgcolor: "white",
      })),
      shapes: rows.map(row => ({
        type: "rect", xref: "paper", x0: 0, x1: 1, y0: row.y - BAR / 2, y1: row.y + BAR / 2,
        fillcolor: BAND, line: {width: 0}, layer: "below",
      })),
      xaxis: timeAxis(element, zoom.range),
      yaxis: {
        range: [y + 0.6, -0.4], fixedrange: true, showgrid: false, zeroline: false,
        tickvals: rows.map(row => row.y),
        ticktext: rows.map(row => `${plain(shortened(row.name, isNarrow(element) ? 14 : 22))} `),
      },
    });
  });
}

// The menu always names what the chart shows, and choosing an entry shows that.
function zoomControls(element, places, zoom) {
  const menu = element.querySelector("select"), button = element.querySelector("button");
  const entries = [{name: "everything", range: zoom.whole}, ...places], dragged = new Option();
  menu.append(...entries.map(entry => new Option(entry.name)));
  menu.onchange = () => zoom.to(entries[menu.selectedIndex]?.range ?? zoom.range);
  button.onclick = () => zoom.to();
  function follow() {
    const isShown = ({range}) => range.every((at, side) => Math.abs(at - zoom.range[side]) < 1e-6);
    const index = isShown(entries[menu.selectedIndex] ?? entries[0])
      ? menu.selectedIndex % entries.length : entries.findIndex(isShown);
    dragged.text = zoom.range.map(at => timeText(at, 6)).join(" to ");
    if (index < 0) menu.append(dragged);
    else dragged.remove();
    menu.selectedIndex = index < 0 ? entries.length : index;
    button.disabled = index === 0;
  }
  zoom.followers.push(follow);
  follow();
}
