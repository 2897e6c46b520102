// The print button, and keeping a live page up to date. The pages work without either.
for (const button of document.querySelectorAll("[data-print]")) button.hidden = false;
document.addEventListener("click", (event) => event.target.matches("[data-print]") && print());

const main = document.querySelector("main");
let shown = main.innerHTML;

async function update() {
  if (!document.hidden) {
    const response = await fetch(location.href).catch(() => null);
    document.querySelector("#stale").hidden = Boolean(response?.ok);
    if (response?.ok) {
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
      if (!fresh.hasAttribute("data-live")) return location.reload();
      const isInUse = main.querySelector(":focus-visible, details[open]") || !getSelection().isCollapsed;
      if (fresh.innerHTML !== shown && !isInUse) {
        shown = fresh.innerHTML;
        main.replaceChildren(...fresh.childNodes);
      }
    }
  }
  setTimeout(update, 2000);
}

if (main.hasAttribute("data-live")) setTimeout(update, 500);
