// Every page works without this script. It spares a reload where a page changes in place.
"use strict";

// The server renders the page at an address, and its parts are taken from there.
async function pageAt(address, signal) {
  const response = await fetch(address, { signal });
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

function showFailure(place, page) {
  const notice = document.createElement("p");
  notice.className = "notice";
  notice.textContent =
    page?.querySelector("#problem")?.textContent ?? "The explorer does not answer. Start it again.";
  place.replaceChildren(notice);
}

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const text = target.previousElementSibling;
  getSelection().selectAllChildren(text);
  await navigator.clipboard?.writeText(text.textContent);
  target.textContent = navigator.clipboard ? "Copied" : "Selected";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

function followLimit(form) {
  const slider = form.querySelector("[type=range]");
  const stops = slider.dataset.stops.split(" ");
  let isCounting = false;

  function mark(position) {
    document.querySelector("#marker").setAttribute("transform", `translate(${position} 0)`);
    slider.setAttribute("aria-valuetext", form.limit.value);
  }

  // One request runs at a time, and the next asks for wherever the limit is by then.
  async function count() {
    if (isCounting) return;
    isCounting = true;
    const outcome = document.querySelector("#outcome");
    outcome.setAttribute("aria-busy", "true");
    for (let counted = null; counted !== form.limit.value && form.limit.value; ) {
      counted = form.limit.value;
      const address = `${form.action}?${new URLSearchParams(new FormData(form))}`;
      const page = await pageAt(address).catch(() => null);
      const fresh = page?.querySelector("#outcome");
      if (!fresh) {
        showFailure(outcome, page);
        continue;
      }
      outcome.replaceChildren(...fresh.children);
      history.replaceState(null, "", address);
      if (counted === form.limit.value && counted !== stops[slider.value]) {
        slider.value = fresh.dataset.position * slider.max;
        mark(fresh.dataset.position);
      }
    }
    outcome.removeAttribute("aria-busy");
    isCounting = false;
  }

  slider.addEventListener("input", () => {
    form.limit.value = stops[slider.value];
    mark(slider.value / slider.max);
  });
  form.addEventListener("input", count);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    count();
  });
}

function followSearch(search) {
  const list = document.querySelector(".documents");
  const [stop, more] = [search.querySelector("#stop"), search.querySelector("#more")];
  let running;

  async function goOn() {
    const { signal } = (running = new AbortController());
    const enough = list.children.length + 50;
    [stop.hidden, more.hidden] = [false, true];
    while (search.dataset.next && list.children.length < enough) {
      const page = await pageAt(search.dataset.next, signal).catch(() => null);
      if (signal.aborted) break;
      const fresh = page?.querySelector("#search");
      if (!fresh) return showFailure(search, page);
      list.append(...page.querySelector(".documents").children);
      search.querySelector("#found").textContent = list.children.length;
      search.querySelector("#searched").textContent = fresh.querySelector("#searched").textContent;
      search.querySelector("progress").value = fresh.querySelector("progress").value;
      search.dataset.next = more.href = fresh.dataset.next ?? "";
    }
    const hadFocus = document.activeElement === stop;
    [stop.hidden, more.hidden] = [true, !search.dataset.next];
    if (hadFocus) more.focus();
    document.querySelector("#nothing").hidden = list.children.length > 0 || !more.hidden;
  }

  stop.addEventListener("click", () => running.abort());
  more.addEventListener("click", (event) => {
    event.preventDefault();
    goOn();
    stop.focus();
  });
  goOn();
}

// The server waits a little before it answers that it is not done.
async function followPending(part) {
  while (part.hasAttribute("data-pending")) {
    const page = await pageAt(location.href).catch(() => null);
    const fresh = page?.getElementById(part.id);
    if (!fresh) return showFailure(part, page);
    if (!fresh.hasAttribute("data-pending")) return part.replaceWith(fresh);
  }
}

document.querySelectorAll("form#limit").forEach(followLimit);
document.querySelectorAll("#search[data-next]").forEach(followSearch);
document.querySelectorAll("[data-pending]").forEach(followPending);
