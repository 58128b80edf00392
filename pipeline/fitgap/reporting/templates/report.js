// The page reads without this. It adds the filters, and the decisions on doubtful labels.
"use strict";
const { classes, decided } = JSON.parse(document.getElementById("corrections").textContent);
const decisions = new Map(decided);
const UNDECIDED = "undecided", DROP = "drop", MANY_CLASSES = 50;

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

function toCsvCell(text) {
  // A spreadsheet would run such text as a formula. fitgap removes the quote mark again.
  const marked = /^\s*(?![+-]\d+(\.\d+)?$)[=+\-@]/.test(text) ? `'${text}` : text;
  return `"${marked.replaceAll('"', '""')}"`;
}

function saveCorrections() {
  const rows = [...decisions].map((row) => `${row.map(toCsvCell).join(",")}\n`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeffpath,label\n", ...rows], { type: "text/csv" }));
  link.download = "corrections.csv";
  link.click();
}

function addDecisionMenu(photo, button) {
  const { path, label, predicted } = photo.dataset;
  const select = document.createElement("select");
  const choice = (words, name) => new Option(`${words} ${name}`, `label:${name}`);
  select.className = "decision";
  select.setAttribute("aria-label", `The label of ${path}`);
  select.append(new Option("Undecided", UNDECIDED), choice("Keep", label), choice("Change to", predicted));
  select.append(new Option("Drop this image", DROP));
  const others = classes.filter((name) => name !== label && name !== predicted);
  const fill = () => select.append(...others.splice(0).map((name) => choice("Change to", name)));
  // With many classes, fill a menu only when it is opened.
  if (classes.length <= MANY_CLASSES) fill();
  for (const event of ["focus", "pointerdown"]) select.addEventListener(event, fill);
  select.addEventListener("change", () => {
    if (select.value === UNDECIDED) decisions.delete(path);
    else decisions.set(path, select.value === DROP ? "" : select.value.slice("label:".length));
    photo.classList.toggle("decided", select.value !== UNDECIDED);
    button.disabled = decisions.size === 0;
    button.textContent = `Save corrections.csv (${decisions.size})`;
  });
  photo.querySelector("figcaption").before(select);
}

function unfold() {
  const target = document.getElementById(location.hash.slice(1));
  const folded = target?.closest("details");
  if (folded) folded.open = true;
  target?.scrollIntoView();
}

document.querySelectorAll(".filter").forEach(addClassFilter);
const doubtful = document.getElementById("doubtful");
if (doubtful) {
  const button = Object.assign(document.createElement("button"), { disabled: true, onclick: saveCorrections });
  button.textContent = "Save corrections.csv";
  doubtful.querySelector(".controls").append(button);
  doubtful.querySelectorAll("figure").forEach((photo) => addDecisionMenu(photo, button));
}
addEventListener("hashchange", unfold);
unfold();
