// Saving charts, marking tables that overflow, and printing.

const selectAll = (selector) => [...document.querySelectorAll(selector)];

async function saveChart(figure, format) {
  let url = figure.querySelector("img").src;
  if (format === "png") {
    const image = Object.assign(new Image(), { src: url });
    await image.decode();
    const canvas = Object.assign(document.createElement("canvas"), { width: 2 * image.width, height: 2 * image.height });
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    url = canvas.toDataURL();
  }
  const name = tokenize(figure.dataset.name).join("-").slice(0, 60) || "chart";
  Object.assign(document.createElement("a"), { href: url, download: `${name}.${format}` }).click();
}

function markOverflow(container) {
  const overflows = container.scrollWidth > container.clientWidth + 1;
  const table = container.firstElementChild;
  const [first, second = 0] = [...table.rows[0].cells].map((cell) => cell.getBoundingClientRect().width);
  const hasTwoLabels = table.dataset.textColumns > 1 && first + second < 0.6 * container.clientWidth;
  container.previousElementSibling.hidden = !overflows;
  container.tabIndex = overflows ? 0 : -1;
  container.classList.toggle("scrolling", overflows);
  container.classList.toggle("two-labels", overflows && hasTwoLabels);
  container.style.setProperty("--label-width", `${first}px`);
}

selectAll(".long").forEach(initializeSearchTable);
selectAll("#picker").forEach(initializePicker);
for (const button of selectAll(".save button")) {
  button.addEventListener("click", () => saveChart(button.closest("figure"), button.dataset.format));
}
for (const container of selectAll(".scroll")) {
  const observer = new ResizeObserver(() => requestAnimationFrame(() => markOverflow(container)));
  [container, container.firstElementChild].forEach((element) => observer.observe(element));
  markOverflow(container);
}
let expandedForPrint = [];
onPrintChange((isPrinting) => {
  expandedForPrint.forEach((details) => { details.open = false; });
  expandedForPrint = isPrinting ? selectAll("details:not([open])") : [];
  expandedForPrint.forEach((details) => { details.open = true; });
});
document.body.dataset.ready = "true";
