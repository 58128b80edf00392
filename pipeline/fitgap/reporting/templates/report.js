// The page reads without this. It adds the filters, and the decisions on doubtful labels.
"use strict";
const { classes, decided, digest } = JSON.parse(document.getElementById("corrections").textContent);
const UNDECIDED = "undecided", DROP = "drop", LABEL = "label:", MANY_CLASSES = 50;

function addClassFilter(select) {
  const gallery = select.closest(".gallery");
  const [unfolded, folded] = gallery.querySelectorAll(".photos");
  const photos = [...gallery.querySelectorAll("figure")];
  const unfoldedCount = unfolded.children.length;
  select.closest(".controls").hidden = false;
  select.addEventListener("change", () => {
    photos.forEach((photo, index) => {
      photo.hidden = select.value !== "" && photo.dataset.label !== select.value;
      (select.value === "" && index >= unfoldedCount ? folded : unfolded).append(photo);
    });
    if (folded) folded.parentElement.hidden = select.value !== "";
  });
}

// Decisions on doubtful labels. The browser's storage keeps them between visits, and the saved
// file is read from the menus themselves, so it cannot differ from what the page shows.

const menus = new Map();
let storageFailed = false, isSaved = true;

const storageKey = (path) => `fitgap:${digest}:${path}`;

function store(path, choice) {
  try {
    if (choice === UNDECIDED) localStorage.removeItem(storageKey(path));
    else localStorage.setItem(storageKey(path), choice);
  } catch {
    // Storage is full or forbidden, as in a sandboxed frame.
    storageFailed = true;
  }
}

function restoreDecisions() {
  // The menus are then newer than the storage.
  if (storageFailed) return;
  for (const [path, select] of menus) {
    let choice;
    try {
      choice = localStorage.getItem(storageKey(path));
    } catch {
      break;
    }
    if (choice) listAllClasses(select);
    select.value = choice ?? UNDECIDED;
    if (select.selectedIndex < 0) select.value = UNDECIDED;
  }
  showDecisions();
}

function listDecisions() {
  return [...menus]
    .filter(([, select]) => select.value !== UNDECIDED)
    .map(([path, select]) => [path, select.value === DROP ? "" : select.value.slice(LABEL.length)]);
}

function showDecisions() {
  for (const select of menus.values()) {
    select.closest("figure").classList.toggle("decided", select.value !== UNDECIDED);
  }
  const count = listDecisions().length;
  document.getElementById("save").disabled = count === 0;
  document.getElementById("decision-count").textContent = count;
}

function toCsvCell(text) {
  // A spreadsheet would run such text as a formula. fitgap removes the quote mark again.
  const marked = /^\s*(?![+-]\d+(\.\d+)?$)[=+\-@]/.test(text) ? `'${text}` : text;
  return `"${marked.replaceAll('"', '""')}"`;
}

function saveCorrections() {
  const rows = [...decided, ...listDecisions()].map((row) => `${row.map(toCsvCell).join(",")}\n`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeffpath,label\n", ...rows], { type: "text/csv" }));
  link.download = "corrections.csv";
  link.click();
  isSaved = true;
}

const labelOption = (words, name) => new Option(`${words} ${name}`, LABEL + name);

function listAllClasses(select) {
  const listed = new Set([...select.options].map((option) => option.value));
  const others = classes.filter((name) => !listed.has(LABEL + name));
  select.append(...others.map((name) => labelOption("Change to", name)));
}

function addDecisionMenu(photo) {
  const { path, label, predicted } = photo.dataset;
  const select = document.createElement("select");
  select.className = "decision";
  // Otherwise Back refills the menus from the browser's history, behind this script's back.
  select.autocomplete = "off";
  select.setAttribute("aria-label", `The label of ${path}`);
  select.append(new Option("Undecided", UNDECIDED), labelOption("Keep", label));
  select.append(labelOption("Change to", predicted), new Option("Drop this image", DROP));
  // With many classes, fill a menu only when it is opened.
  if (classes.length <= MANY_CLASSES) listAllClasses(select);
  for (const event of ["focus", "pointerdown"]) select.addEventListener(event, () => listAllClasses(select));
  select.addEventListener("change", () => {
    isSaved = false;
    store(path, select.value);
    showDecisions();
  });
  photo.querySelector("figcaption").before(select);
  menus.set(path, select);
}

// Folds

function unfold(hash) {
  const target = document.getElementById(hash.slice(1));
  const fold = target?.closest("details");
  if (!fold) return;
  fold.open = true;
  target.scrollIntoView();
}

function openFoldsToPrint() {
  const closed = [...document.querySelectorAll("details:not([open])")];
  closed.forEach((fold) => (fold.open = true));
  addEventListener("afterprint", () => closed.forEach((fold) => (fold.open = false)), { once: true });
}

document.querySelectorAll(".filter").forEach(addClassFilter);
document.querySelectorAll("#doubtful figure").forEach(addDecisionMenu);
if (menus.size) {
  document.getElementById("save").addEventListener("click", saveCorrections);
  restoreDecisions();
  // After Back, and when another tab of this report decides.
  for (const event of ["pageshow", "storage"]) addEventListener(event, restoreDecisions);
  addEventListener("beforeunload", (event) => {
    if (storageFailed && !isSaved) event.preventDefault();
  });
}
// A click on a link to the current address changes no hash, so listen for both.
for (const link of document.querySelectorAll('a[href^="#"]')) link.addEventListener("click", () => unfold(link.hash));
addEventListener("hashchange", () => unfold(location.hash));
addEventListener("beforeprint", openFoldsToPrint);
unfold(location.hash);
