// What the pages do in the browser: files, which never pass through Gradio's file routes, and the keys for ranking.
window.tercet = {
  download(name, text) {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([text], { type: "application/jsonl" }));
    link.download = name;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60000);
  },

  // Resolves to the file's name and, in base64, enough of it for the server to tell whether it is too large.
  chooseFile(accept, mostBytes) {
    return new Promise((resolve) => {
      const input = Object.assign(document.createElement("input"), { type: "file", accept });
      input.oncancel = () => resolve(["", ""]);
      input.onchange = () => {
        const [file] = input.files;
        const reader = new FileReader();
        reader.onload = () => resolve([file.name, reader.result.split(",")[1] ?? ""]);
        reader.onerror = input.oncancel;
        reader.readAsDataURL(file.slice(0, mostBytes));
      };
      input.click();
    });
  },
};

document.addEventListener("keydown", (event) => {
  const page = document.querySelector("#rank");
  const isTyping = event.target.matches("textarea, input[type=text]");
  if (!page?.offsetParent || isTyping || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;

  const cards = [...page.querySelectorAll(".card")].filter((card) => card.querySelector("input")?.offsetParent);
  const marked = cards.findIndex((card) => card.hasAttribute("data-current"));
  const isBegun = cards.some((card) => card.querySelector("input:checked"));
  const current = Math.max(marked, 0);
  const mark = (index) => {
    const next = cards.at(index % cards.length);
    for (const card of cards) card.toggleAttribute("data-current", card === next);
    next?.scrollIntoView({ block: "nearest" });
  };
  const step = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 }[event.key];
  const button = { enter: "#rank-save", s: "#rank-skip", u: "#rank-undo" }[event.key.toLowerCase()];

  if (/^[1-9]$/.test(event.key)) {
    const place = cards[current]?.querySelectorAll("input")[event.key - 1];
    if (!place) return;
    place.click();
    mark(current + 1);
  } else if (step && cards.length) {
    mark(current + step);
  } else if (button && (event.key !== "Enter" || isBegun)) {
    page.querySelector(button).click();
  } else {
    return;
  }
  event.preventDefault();
});

// A new prompt starts at its first reply.
document.addEventListener("click", (event) => {
  if (!event.target.closest("#rank-save, #rank-skip, #rank-undo")) return;
  for (const card of document.querySelectorAll("#rank .card")) card.removeAttribute("data-current");
});

// The chat holds each message as escaped HTML, and Gradio's editor would open with that in place of the text.
document.addEventListener("focusin", ({ target }) => {
  if (!target.matches("#log textarea") || target.dataset.isPlain) return;
  target.dataset.isPlain = "yes";
  target.value = new DOMParser().parseFromString(target.value, "text/html").body.textContent;
  target.dispatchEvent(new Event("input"));
});
