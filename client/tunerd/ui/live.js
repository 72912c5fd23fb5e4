// Keeps the page current, and posts its forms. All HTML comes from the server, which escapes it.
"use strict";

const POLL_MS = 1500;
const byId = (id) => document.getElementById(id);
const slider = document.querySelector("#slider input");
let newestRequest = 0;

// A video that a script inserts does not take its `muted` attribute in every browser, and would then not start.
const muteClips = () => document.querySelectorAll("video").forEach((clip) => (clip.muted = true));

async function refresh() {
  const request = ++newestRequest;
  let trouble = "";
  try {
    const response = await fetch(location.href);
    const text = await response.text();
    if (request !== newestRequest) return;
    if (response.ok) swapIn(new DOMParser().parseFromString(text, "text/html"));
    else trouble = text;
  } catch {
    trouble = "This page is out of date: `tunerd ui` no longer answers.";
  }
  byId("trouble").textContent = trouble;
  byId("trouble").hidden = !trouble;
}

function swapIn(fresh) {
  const boxes = () => [...document.querySelectorAll("input[type=checkbox]")];
  const ticked = new Set(boxes().filter((box) => box.checked).map((box) => box.value));
  for (const part of fresh.querySelectorAll(".live")) patch(byId(part.id), part);
  for (const box of boxes()) box.checked = ticked.has(box.value); // A new run moves the rows down.
  muteClips();
  placeSlider();
}

// Changes only the nodes that differ, so that focus, scrolling and a click under way all survive.
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeName !== fresh.nodeName || shown.nodeType !== Node.ELEMENT_NODE) {
    shown.replaceWith(document.importNode(fresh, true));
    return;
  }
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  while (shown.childNodes.length > fresh.childNodes.length) shown.lastChild.remove();
  fresh.childNodes.forEach((child, index) => {
    if (shown.childNodes[index]) patch(shown.childNodes[index], child);
    else shown.append(document.importNode(child, true));
  });
}

const picturedSteps = () => byId("shown")?.dataset.steps.split(" ") ?? [];

function placeSlider() {
  if (!slider) return;
  const steps = picturedSteps();
  byId("slider").hidden = !steps.length;
  if (!steps.length) return;
  slider.max = steps.length - 1;
  slider.value = steps.indexOf(byId("shown").elements.step.value);
  slider.setAttribute("aria-valuetext", `step ${steps[slider.value]}`);
}

// With no step in its address, the page follows the newest images.
function showStep(step) {
  const url = new URL(location.href);
  if (step === undefined) url.searchParams.delete("step");
  else url.searchParams.set("step", step);
  history.replaceState(null, "", url);
  return refresh();
}

async function post(form, button) {
  const answer = byId("answer");
  answer.className = "";
  answer.textContent = `${button.textContent}…`;
  try {
    const body = new URLSearchParams(new FormData(form, button));
    const response = await fetch(button.formAction, { method: "POST", body });
    if (!response.ok) throw new Error(await response.text());
    const result = await response.json();
    if (result.file) Object.assign(document.createElement("a"), { href: result.file, download: "" }).click();
    await ("step" in result ? showStep(result.step) : refresh());
    answer.textContent = result.message;
  } catch (error) {
    answer.className = "failed";
    answer.textContent = error.message;
  }
}

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

slider?.addEventListener("input", () => showStep(slider.value === slider.max ? undefined : picturedSteps()[slider.value]));
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  event.preventDefault();
  post(event.target, event.submitter);
});
placeSlider();
setTimeout(poll, POLL_MS);
