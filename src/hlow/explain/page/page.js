// The views, and what ties them together: the chosen line, search and the keys.

const data = JSON.parse(document.getElementById("data").textContent);
const [search, matchCount, detail] = ["search", "matches", "detail"].map((id) => document.getElementById(id));
const columns = data.columns ?? [];
const kernelAt = new Map((data.kernels ?? []).map((kernel) => [kernel.vertex, kernel]));
let [chosen, lit, current] = [null, new Set(), null];

function inverse(edges) {
  const result = {};
  for (const [from, targets] of Object.entries(edges ?? {})) {
    for (const target of targets) (result[target] ??= []).push(Number(from));
  }
  return result;
}

const [children, owners] = [inverse(data.parents), inverse(data.contents)];

function reach(starts, edges) {
  const found = new Set(starts);
  for (const vertex of found) for (const next of edges[vertex] ?? []) found.add(next);
  return found;
}

// What a vertex came from and what it became, but not what else came from the same place.
function related(vertex) {
  const own = reach([vertex], data.contents);
  const others = [...reach(own, data.parents), ...reach(own, children)].filter((other) => !own.has(other));
  return new Set([...own, ...reach([vertex, ...others], owners)]);
}

function describe(vertex) {
  const column = columns.findLast((each) => vertex !== null && each.start <= vertex);
  if (!column) {
    const hint = "Click any line to light up what it came from and what it became.";
    return [columns.length ? hint : "Choose a pass to see what it changed. Green lines were added, and red ones removed."];
  }
  const kernel = kernelAt.get(vertex) ?? kernelAt.get(data.contents[vertex]?.[0]);
  if (kernel) {
    const reasons = kernel.unfused.map((text) => element("div", {}, `Not fused: ${text}`));
    return [element("b", {}, kernel.name), ` is one kernel. It computes ${kernel.operations}; ${kernel.work}.`, ...reasons];
  }
  const reached = columns.filter((other) => other !== column && other.lit.length);
  const counts = reached.map((other) => `${other.title} ${other.lit.length}`).join(", ");
  const linked = counts ? `Lines that go with it: ${counts}.` : "No other line goes with it.";
  const [note, ...numpy] = (data.notes[vertex] ?? linked).split("\n");
  const line = element("div", {}, element("code", {}, column.lines[vertex - column.start].trim()));
  return [line, note, ...(numpy.length ? [element("div", {}, "In NumPy: ", element("code", {}, numpy.join("\n")))] : [])];
}

function markPictures() {
  for (const node of document.querySelectorAll("[data-vertex]")) node.classList.toggle("lit", lit.has(Number(node.dataset.vertex)));
}

function choose(vertex) {
  [chosen, lit] = [vertex, vertex === null ? new Set() : related(vertex)];
  const sorted = [...lit].sort((a, b) => a - b);
  for (const column of columns) {
    column.lit = sorted.map((other) => other - column.start).filter((index) => index >= 0 && index < column.lines.length);
    column.count.textContent = column.lit.length ? `${column.lit.length} lit ↓` : "";
    const isOwn = lit.size > 0 && column.lit.includes(vertex - column.start);
    column.list.cursor = isOwn ? vertex - column.start : -1;
    column.list.reveal(isOwn ? [column.list.cursor] : column.lit);
  }
  detail.replaceChildren(...describe(vertex));
  markPictures();
}

// Moves to the next run of lit lines, and leaves the choice as it is.
function nextLit(column, direction) {
  const starts = column.lit.filter((index, n) => column.lit[n - 1] !== index - 1);
  const { list } = column;
  const next = direction > 0 ? starts.find((index) => index > list.cursor) : starts.findLast((index) => index < list.cursor);
  if (!starts.length) return;
  list.cursor = next ?? starts.at(direction > 0 ? 0 : -1);
  list.reveal([list.cursor]);
}

function columnNode(column) {
  const classOf = (index) => (column.start + index === chosen ? "chosen" : lit.has(column.start + index) && "lit");
  column.list = new Lines(column.title, classOf, (index) => choose(column.start + index));
  column.list.show(column.lines);
  column.count = element("button", { class: "count", tabindex: -1, title: "Go to the next lit lines", onclick: () => nextLit(column, 1) });
  const toggle = () => (widen.textContent = node.classList.toggle("wide") ? "narrow" : "widen");
  const widen = element("button", { class: "widen", onclick: toggle }, "widen");
  const head = [element("h2", {}, column.title, column.count, widen), element("p", { title: column.about }, column.about)];
  const node = element("section", { class: `column ${column.key}` }, element("div", { class: "head" }, ...head), column.list.node);
  return node;
}

const columnNodes = columns.map(columnNode);

function codeView(view) {
  view.lists = columns.map((column) => column.list);
  const bands = [columnNodes.slice(0, 4), columnNodes.slice(4)].filter((nodes) => nodes.length);
  return bands.map((nodes) => element("div", { class: "band" }, ...nodes));
}

function kernelsView() {
  const block = (text, kind) => element("div", { class: kind }, text);
  const rows = data.kernels.map((kernel) => [
    kernel.vertex,
    [element("b", {}, kernel.name), block(kernel.shape, "faint"), block(kernel.like ? `same code as ${kernel.like}` : "", "faint")],
    [block(kernel.operations), block(kernel.lines, "faint"), ...nestsOf(kernel)],
    kernel.work.split(", ").map((text) => element("div", { style: "white-space:nowrap;margin:0" }, text)),
    kernel.unfused.map((text) => block(text)),
  ]);
  const about =
    "A kernel is one function of machine code. Values that pass within it stay in registers or cache; those that pass between kernels go through memory.";
  return [intro(about), table(["Kernel", "What it computes", "Work", "Why its inputs were not fused into it"], rows)];
}

function nestsOf(kernel) {
  // A click on the row would leave this view.
  const stay = { onclick: (event) => event.stopPropagation() };
  return kernel.nests ? [element("details", stay, element("summary", {}, "Nests and schedule"), element("pre", {}, kernel.nests))] : [];
}

function passesView(view) {
  const kinds = { "+": "added", "-": "removed", "@": "hunk" };
  const diff = new Lines("Diff", (index) => kinds[diff.lines[index][0]]);
  const [list, caption] = [element("div", { class: "pass-list" }), element("span", { id: "pass" })];
  const slider = element("input", { type: "range", min: 0, "aria-label": "Pass", oninput: () => showPass(slider.valueAsNumber) });
  const options = data.modules.map((module) => element("option", {}, module.name));
  const picker = element("select", { "aria-label": "Module", onchange: () => showModule() }, ...options);
  const onlyChanges = element("input", { type: "checkbox", onchange: () => showModule() });
  let passes = [];

  function showPass(number) {
    const pass = passes[(slider.value = number)];
    caption.replaceChildren(...(pass ? [element("b", {}, pass.name), ` ${pass.summary}`, pass.note && ` (${pass.note})`] : []));
    diff.show(pass?.diff.length ? pass.diff : [pass ? "# This pass changed nothing." : "# No pass to show."]);
    [...list.children].forEach((row, n) => row.setAttribute("aria-current", n === number));
    list.children[number]?.scrollIntoView({ block: "nearest" });
  }

  function showModule() {
    const numbered = data.modules[picker.selectedIndex].passes.map((pass, n) => ({ ...pass, number: n + 1 }));
    passes = numbered.filter((pass) => pass.diff.length || !onlyChanges.checked);
    slider.max = passes.length - 1;
    const row = (pass, n) =>
      element(
        "button",
        { class: pass.diff.length ? null : "idle", tabindex: -1, title: pass.note, onclick: () => showPass(n) },
        element("span", {}, `${pass.number}. ${pass.name}`),
        element("span", {}, pass.summary),
      );
    list.replaceChildren(...passes.map(row));
    showPass(Math.max(passes.findIndex((pass) => pass.diff.length), 0));
  }

  picker.selectedIndex = options.length - 1;
  picker.hidden = options.length < 2;
  onlyChanges.checked = data.modules.at(-1).passes.length > 30;
  showModule();
  Object.assign(view, { lists: [diff], first: slider });
  const controls = element("div", { class: "intro controls" }, picker, slider, element("label", {}, onlyChanges, " only those that changed it"), caption);
  return [controls, element("div", { class: "band" }, list, diff.node)];
}

function filesView() {
  const named = (names) => (names.length > 1 ? `${names.length} files, such as ${names[0]}` : names[0]);
  const rows = data.modules.flatMap(({ name, files }) => files.map(([about, names], n) => [null, n ? "" : name, named(names), about]));
  return [table(["Module", "File", "What it is"], rows)];
}

const picture = (part, build) => part && (() => (part.missing ? [intro(part.missing)] : build(part)));
const views = Object.entries({
  Code: data.columns && codeView,
  Kernels: data.kernels && kernelsView,
  Graph: picture(data.graph, graphView),
  Passes: passesView,
  Memory: picture(data.memory, memoryView),
  Roofline: picture(data.roofline, rooflineView),
  Files: data.modules[0].files && filesView,
})
  .filter(([, build]) => build)
  .map(([name, build], n) => ({ name, build, tab: element("button", { role: "tab", onclick: () => open(views[n]) }, name) }));

function open(view) {
  if (!view.node) {
    view.node = element("div", { class: "view", id: view.name.toLowerCase(), role: "tabpanel" }, ...view.build(view));
    document.querySelector("main").append(view.node);
  }
  for (const other of views) {
    other.tab.setAttribute("aria-selected", other === view);
    if (other.node) other.node.hidden = other !== view;
  }
  current = view;
  markPictures();
  view.lists?.forEach((list) => list.draw());
  view.node.querySelector("[data-vertex].lit")?.scrollIntoView({ block: "center", inline: "center" });
}

let [matches, match] = [[], -1];

function find() {
  if (!current.lists) open(views[0]);
  const needle = search.value.toLowerCase();
  [matches, match] = [[], -1];
  for (const list of current.lists) {
    list.found = new Set();
    list.lines.forEach((line, index) => needle && line.toLowerCase().includes(needle) && list.found.add(index));
    list.found.forEach((index) => matches.push([list, index]));
    list.reveal([...list.found].slice(0, 1));
  }
  matchCount.textContent = needle && `${matches.length} found`;
}

function nextMatch(direction) {
  if (!current.lists?.some((list) => list.found.size)) find();
  if (!matches.length) return;
  match = (Math.max(match + direction, -1) + matches.length) % matches.length;
  matches[match][0].go(matches[match][1]);
  matchCount.textContent = `${match + 1} of ${matches.length}`;
}

function onKey({ key, target, shiftKey }) {
  const at = columns.findIndex((column) => column.list.node === target);
  if (target === search) {
    if (key === "Enter") nextMatch(shiftKey ? -1 : 1);
    else if (key === "Escape") (matches[match]?.[0].node ?? current.tab).focus();
    else return false;
  } else if (key === "/") search.select();
  else if (key === "Escape" && columns.length) choose(null);
  else if (views[key - 1]) {
    open(views[key - 1]);
    (current.first ?? current.node.querySelector("[tabindex='0']") ?? current.tab).focus({ preventScroll: true });
  } else if (key === "Enter" && target.dataset.vertex) choose(Number(target.dataset.vertex));
  else if (at >= 0 && (key === "n" || key === "p")) nextLit(columns[at], key === "n" ? 1 : -1);
  else if (at >= 0 && (key === "ArrowLeft" || key === "ArrowRight") && !shiftKey) {
    const column = columns[at + (key === "ArrowLeft" ? -1 : 1)];
    column?.list.node.focus();
    if (column && column.list.cursor < 0) nextLit(column, 1);
  } else return false;
  return true;
}

document.addEventListener("keydown", (event) => {
  if (!event.ctrlKey && !event.metaKey && !event.altKey && onKey(event)) event.preventDefault();
});
document.addEventListener("click", ({ target }) => {
  const node = target.closest("[data-vertex]");
  if (node) choose(Number(node.dataset.vertex));
});
search.addEventListener("input", find);

document.title = `${data.title} - hlow explain`;
document.querySelector("h1").textContent = data.title;
document.getElementById("headline").textContent = data.headline;
const [relaxedHeadline, ...relaxedUses] = data.relaxed ?? [];
document.getElementById("relaxed").hidden = !relaxedHeadline;
document.querySelector("#relaxed summary").textContent = relaxedHeadline ?? "";
document.querySelector("#relaxed pre").textContent = relaxedUses.join("\n");
document.getElementById("keys").hidden = !columns.length;
document.querySelector("nav").append(...views.map((view) => view.tab));
open(views[0]);
choose(null);
columns[0]?.list.node.focus();
