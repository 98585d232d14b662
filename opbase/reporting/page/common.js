"use strict";
const DATA = JSON.parse(document.getElementById("data").textContent);
const INK = "#1f2937", MUTED = "#6b7280", RULE = "#e5e7eb", BAND = "#f6f7f9";
const CONFIG = {displayModeBar: false, doubleClick: false, showTips: false};

// Plotly reads a little HTML in every label.
const plain = text => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shortened = (text, most) => text.length > most ? `${text.slice(0, most - 1)}…` : text;
const colorOf = category => DATA.colors[category] ?? DATA.colors.host;
const isNarrow = element => element.clientWidth < 640;
const margins = element => ({l: isNarrow(element) ? 96 : 150, r: 26, t: 4, b: 28});

// Times and sizes read as in the terminal.
const timeUnit = us => us >= 1e6 ? ["s", 1e6] : us >= 1e3 ? ["ms", 1e3] : ["us", 1];
const digits = (value, count) => String(+value.toPrecision(count));

function timeText(us, count = 4) {
  const [unit, scale] = timeUnit(us);
  return `${digits(us / scale, count)} ${unit}`;
}

function sizeText(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${digits(bytes / 1024 ** power, 4)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// One unit for every time axis of the page.
const [TIME_UNIT, TIME_SCALE] = timeUnit(Math.max(0, ...DATA.views.map(view => view.time_us)));

function timeAxis(element, [from, to]) {
  return {
    range: [from / TIME_SCALE, to / TIME_SCALE], ticksuffix: ` ${TIME_UNIT}`, tickformat: ".9~r",
    nticks: isNarrow(element) ? 4 : 10, tickangle: 0, gridcolor: RULE, zeroline: false,
    tickfont: {color: MUTED},
  };
}

// A logarithmic axis with at least a few ticks, and no more than fit.
function logAxis(low, high, pixels) {
  const decades = Math.log10(high / low), room = pixels / 55 / decades;
  const steps = room >= 9 ? [1, 1.5, 2, 3, 5, 7] : room >= 3 ? [1, 2, 5] : room >= 2 ? [1, 3] : [1];
  const ticks = [];
  for (let power = Math.floor(Math.log10(low)); 10 ** power <= high; power += Math.ceil(1 / room)) {
    ticks.push(...steps.map(step => step * 10 ** power).filter(tick => low <= tick && tick <= high));
  }
  return {
    type: "log", range: [Math.log10(low), Math.log10(high)], tickvals: ticks, tickangle: 0,
    ticktext: ticks.map(tick => (+tick.toPrecision(2)).toLocaleString("en", {maximumSignificantDigits: 2})),
    gridcolor: RULE, fixedrange: true,
  };
}

// Charts have a fixed height in the page's flow, so that none can paint over what follows it.
function plot(element, traces, layout) {
  const font = {family: getComputedStyle(document.body).fontFamily, size: 12, color: INK};
  element.style.height = `${layout.height}px`;
  Plotly.react(element, traces, {
    font, width: element.clientWidth, margin: margins(element), showlegend: false,
    hovermode: "closest", hoverlabel: {align: "left"}, ...layout,
  }, CONFIG);
}

// Draws now, and again whenever the element is shown at another width.
function fitted(element, draw) {
  let width = 0;
  function fit() {
    if (!element.clientWidth || element.clientWidth === width) return;
    width = element.clientWidth;
    draw();
  }
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(element);
  fit();
}

// The legend is text above the chart, where it wraps and hides nothing. Each key is [name, colour, line].
function legend(element, keys) {
  if (!element.previousElementSibling?.matches(".legend")) {
    element.before(Object.assign(document.createElement("p"), {className: "legend"}));
  }
  element.previousElementSibling.replaceChildren(...keys.map(([name, color, line]) => {
    const key = document.createElement("span"), mark = document.createElement("i");
    mark.style.cssText = line ? `width: 22px; height: 0; border-top: 2px ${line} ${color}` : `background: ${color}`;
    key.append(mark, name);
    return key;
  }));
}

// The stretch of time that several charts show together.
class Zoom {
  constructor(endUs) {
    this.whole = this.range = [0, endUs || 1];
    this.followers = [];
  }

  to([from, to] = this.whole) {
    const range = [Math.max(from, 0), Math.min(to, this.whole[1])];
    if (range[1] - range[0] >= 1e-3) this.range = range;
    for (const follow of this.followers) follow();
  }

  // Makes a chart follow the zoom, and lets a drag or a double click on it change that.
  drives(element, draw) {
    this.followers.push(draw);
    fitted(element, draw);
    element.on("plotly_relayout", () => this.to(element.layout.xaxis.range.map(at => at * TIME_SCALE)));
    element.on("plotly_doubleclick", () => this.to());
  }
}
