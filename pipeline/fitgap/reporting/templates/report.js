// The page reads without this. It adds the filters, and the decisions on doubtful labels.
"use strict";
const { classes, decided } = JSON.parse(document.getElementById("corrections").textContent);
const decisions = new Map(decided);
const UNDECIDED = "undecided", DROP = "drop", MANY_CLASSES = 50;

function filterBy(select) {
  const gallery = select.closest(".gallery");
  const [first, rest] = gallery.querySelectorAll(".photos");
  const photos = [...gallery.querySelectorAll("figure")], room = first.children.length;
  select.closest(".controls").hidden = false;
  select.addEventListener("change", () => {
    photos.forEach((photo, at) => {
      photo.hidden = select.value !== "" && photo.dataset.label !== select.value;
      (select.value === "" && at >= room ? rest : first).append(photo);
    });
    if (rest) rest.parentElement.hidden = select.value !== "";
  });
}

function asCell(text) {
  // A spreadsheet would run such text as a formula. fitgap reads past the mark.
  const marked = /^\s*(?![+-]\d+(\.\d+)?$)[=+\-@]/.test(text) ? `'${text}` : text;
  return `"${marked.replaceAll('"', '""')}"`;
}

function save() {
  const rows = [...decisions].map((row) => `${row.map(asCell).join(",")}\n`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeffpath,label\n", ...rows], { type: "text/csv" }));
  link.download = "corrections.csv";
  link.click();
}

function decideOn(photo, button) {
  const { path, label, said } = photo.dataset, select = document.createElement("select");
  const choice = (words, name) => new Option(`${words} ${name}`, `label:${name}`);
  select.className = "decision";
  select.setAttribute("aria-label", `The label of ${path}`);
  select.append(new Option("Undecided", UNDECIDED), choice("Keep", label), choice("Change to", said));
  select.append(new Option("Drop this image", DROP));
  const others = classes.filter((name) => name !== label && name !== said);
  const fill = () => select.append(...others.splice(0).map((name) => choice("Change to", name)));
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

document.querySelectorAll(".filter").forEach(filterBy);
const doubtful = document.getElementById("doubtful");
if (doubtful) {
  const button = Object.assign(document.createElement("button"), { disabled: true, onclick: save });
  button.textContent = "Save corrections.csv";
  doubtful.querySelector(".controls").append(button);
  doubtful.querySelectorAll("figure").forEach((photo) => decideOn(photo, button));
}
addEventListener("hashchange", unfold);
unfold();
