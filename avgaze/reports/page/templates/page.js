// This script only adds highlighting: links and panels work without it.
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const boxes = queryAll(".box");
let selected = null;

function highlightAncestors(box) {
  const ancestorIds = new Set(box ? [box.dataset.box, ...box.dataset.ancestors.split(" ")] : []);
  document.body.classList.toggle("tracing", Boolean(box));
  for (const other of boxes) other.classList.toggle("highlighted", ancestorIds.has(other.dataset.box));
  for (const line of queryAll(".line")) {
    line.classList.toggle("highlighted", ancestorIds.has(line.dataset.from) && ancestorIds.has(line.dataset.to));
  }
}

function selectBoxFromHash() {
  // Keep the highlight when the user goes from a panel to the graph.
  if (location.hash !== "#lineage") {
    selected = boxes.find((box) => `#${box.dataset.box}` === location.hash);
  }
  highlightAncestors(selected);
}

function highlightAveragedCells({ metric, datasets }, panel) {
  const column = panel.querySelector(`th[data-metric="${metric}"]`)?.cellIndex;
  for (const row of queryAll("tr[data-dataset]", panel)) {
    if (datasets.split(" ").includes(row.dataset.dataset)) row.cells[column]?.classList.add("highlighted");
  }
}

for (const box of boxes) {
  box.addEventListener("pointerenter", () => highlightAncestors(box));
  box.addEventListener("pointerleave", () => highlightAncestors(selected));
}
addEventListener("click", ({ target }) => {
  const link = target.closest("a[href^='#']");
  if (!link) return;
  for (const cell of queryAll("td.highlighted")) cell.classList.remove("highlighted");
  if (link.dataset.metric) highlightAveragedCells(link.dataset, document.getElementById(link.hash.slice(1)));
});
addEventListener("keydown", ({ key }) => {
  if (key === "Escape") document.querySelector(".trace:target .close")?.click();
});
addEventListener("beforeprint", () => queryAll("details").forEach((part) => (part.open = true)));
addEventListener("hashchange", selectBoxFromHash);
selectBoxFromHash();
