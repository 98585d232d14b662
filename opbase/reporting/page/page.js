const FIRST_ROWS = 12;

function drawView(article, view) {
  const part = selector => article.querySelector(selector), zoom = new Zoom(view.time_us);
  drawTimeline(part(".timeline"), [
    {name: "Run", tracks: view.run},
    {name: "Streams", tracks: view.streams},
    {name: "Engines", tracks: view.engines},
    {name: "Pipes of core 0", tracks: view.pipes.map(name => ({name, kernels: view.kernels}))},
  ], zoom);
  zoomControls(part(".zoom"), view.places, zoom);
  drawUtilization(part(".utilization"), view, zoom);
  if (part(".roofline")) drawRoofline(part(".roofline"), view.roofline);
}

function drawCompared(element) {
  const zoom = new Zoom(Math.max(...DATA.views.map(view => view.time_us)));
  drawTimeline(element.querySelector(".compared"), DATA.views.map(({name, streams, engines}) =>
    ({name, tracks: [...streams.filter(track => track.name === "host"), ...engines]})), zoom);
  zoomControls(element.querySelector(".zoom"), [], zoom);
}

// A row of a tree shows while every row above it that is less deep is open.
function foldTree(table) {
  const rows = [...table.tBodies[0].rows], depthOf = row => +row.dataset.depth;
  function show() {
    let closedAt = Infinity;
    for (const row of rows) {
      row.hidden = depthOf(row) > closedAt;
      if (!row.hidden) closedAt = row.querySelector("[aria-expanded=false]") ? depthOf(row) : Infinity;
    }
  }
  rows.forEach((row, n) => {
    if (!rows[n + 1] || depthOf(rows[n + 1]) <= depthOf(row)) return;
    const button = document.createElement("button");
    const open = isOpen => button.setAttribute("aria-expanded", isOpen);
    button.setAttribute("aria-label", "children");
    button.onclick = () => (open(button.getAttribute("aria-expanded") === "false"), show());
    open(depthOf(row) < 2);
    row.cells[0].prepend(button);
  });
  show();
}

// A long table starts with its first rows, and its total.
function foldRows(table) {
  const extra = [...table.tBodies[0].rows].slice(FIRST_ROWS).filter(row => row.cells[0].textContent !== "total");
  if (extra.length < 4) return;
  const button = Object.assign(document.createElement("button"), {textContent: `Show ${extra.length} more rows`});
  const hide = isHidden => extra.forEach(row => row.hidden = isHidden);
  button.onclick = () => (hide(false), button.remove());
  table.parentElement.after(button);
  hide(true);
}

const drawn = new Set();

function showChosenView() {
  const links = [...document.querySelectorAll("nav a")];
  const chosen = Math.max(links.findIndex(link => link.hash === location.hash), 0);
  document.querySelectorAll("article").forEach((article, n) => {
    article.hidden = n !== chosen;
    links[n].classList.toggle("current", n === chosen);
    if (n === chosen && !drawn.has(n)) drawn.add(n), drawView(article, DATA.views[n]);
  });
}

document.querySelectorAll(".chart").forEach((element, n) => drawChart(element, DATA.charts[n]));
document.querySelectorAll("#side-by-side").forEach(drawCompared);
document.querySelectorAll("table.tree").forEach(foldTree);
document.querySelectorAll("table:not(.tree)").forEach(foldRows);
addEventListener("hashchange", showChosenView);
showChosenView();
