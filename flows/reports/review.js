
// The review of a mined set. Only one page of crops is in the document at a time.
function setUpReview(root) {
  const PAGE_SIZE = 48;
  const STORAGE_PREFIX = "fastpyr-review:";
  const { format, version, fileName, classes } = JSON.parse(root.querySelector("script").textContent);
  const allCrops = classes.flatMap((entry) => entry.crops);
  const grid = root.querySelector(".crops");
  const classSelect = root.querySelector("select");
  const getControl = (name) => root.querySelector(`[name=${name}]`);
  let crops = classes[0].crops;
  let currentIndex = 0;
  let firstIndex = null; // of the page that is shown

  function accessStorage(action) {
    try {
      action();
    } catch {
      root.querySelector("[role=alert]").hidden = false;
    }
  }

  function loadMarks() {
    accessStorage(() => {
      for (const crop of allCrops) crop.mark = localStorage.getItem(STORAGE_PREFIX + crop.id);
    });
  }

  function setMark(crop, mark) {
    crop.mark = mark;
    const key = STORAGE_PREFIX + crop.id;
    accessStorage(() => (mark ? localStorage.setItem(key, mark) : localStorage.removeItem(key)));
  }

  function createTile(crop, index) {
    const tile = root.querySelector("template").content.firstElementChild.cloneNode(true);
    if (crop.url) tile.querySelector("img").src = crop.url;
    else tile.querySelector("img").remove();
    const [, , width, height] = crop.box;
    tile.querySelector(".box").style.width = `${(100 * width) / crop.side}%`;
    tile.querySelector(".box").style.height = `${(100 * height) / crop.side}%`;
    tile.querySelector("b").textContent = crop.caption;
    tile.querySelector("span").textContent = tile.title = crop.image;
    tile.querySelector("em").textContent = crop.error ? `No image: ${crop.error}` : "";
    tile.addEventListener("click", ({ target }) => {
      if (target.matches("button")) setMark(crop, crop.mark === target.value ? null : target.value);
      selectCrop(index);
    });
    return tile;
  }

  function render() {
    const pageIndex = Math.floor(currentIndex / PAGE_SIZE);
    const pageCount = Math.ceil(crops.length / PAGE_SIZE);
    if (firstIndex !== pageIndex * PAGE_SIZE) {
      firstIndex = pageIndex * PAGE_SIZE;
      const pageCrops = crops.slice(firstIndex, firstIndex + PAGE_SIZE);
      grid.replaceChildren(...pageCrops.map((crop, offset) => createTile(crop, firstIndex + offset)));
    }
    for (const [offset, tile] of [...grid.children].entries()) {
      const { mark } = crops[firstIndex + offset];
      tile.dataset.mark = mark ?? "";
      tile.ariaCurrent = firstIndex + offset === currentIndex;
      for (const button of tile.querySelectorAll("button")) button.ariaPressed = button.value === mark;
    }
    const countMarks = (mark) => allCrops.filter((crop) => crop.mark === mark).length;
    getControl("counts").value = `Marked: ${countMarks("object")} object, ${countMarks("ignore")} ignore`;
    getControl("page").value = `Page ${pageIndex + 1} of ${pageCount}`;
    getControl("previous").disabled = pageIndex === 0;
    getControl("next").disabled = pageIndex === pageCount - 1;
  }

  function selectCrop(index) {
    currentIndex = Math.max(0, Math.min(index, crops.length - 1));
    render();
    const tile = grid.children[currentIndex - firstIndex];
    tile.focus({ preventScroll: true });
    tile.scrollIntoView({ block: "nearest" });
  }

  function markAndAdvance(mark) {
    setMark(crops[currentIndex], mark);
    selectCrop(currentIndex + 1);
  }

  function saveMarks() {
    const lines = allCrops
      .filter((crop) => crop.mark)
      .map(({ image, location, label, box, mark }) => JSON.stringify({ image, location, label, box, mark }));
    const text = `{"format": "${format}", "version": ${version}, "marks": [\n${lines.join(",\n")}\n]}\n`;
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
    link.download = fileName;
    link.click();
  }

  const countColumns = () => getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const actions = new Map([
    ["o", () => markAndAdvance("object")],
    ["i", () => markAndAdvance("ignore")],
    ["n", () => markAndAdvance(null)],
    ["s", saveMarks],
    ["arrowleft", () => selectCrop(currentIndex - 1)],
    ["arrowright", () => selectCrop(currentIndex + 1)],
    ["arrowup", () => selectCrop(currentIndex - countColumns())],
    ["arrowdown", () => selectCrop(currentIndex + countColumns())],
    ["pageup", () => selectCrop(firstIndex - PAGE_SIZE)],
    ["pagedown", () => selectCrop(firstIndex + PAGE_SIZE)],
  ]);
  document.addEventListener("keydown", (event) => {
    const action = actions.get(event.key.toLowerCase());
    if (!action || event.ctrlKey || event.metaKey || event.altKey || event.target === classSelect) return;
    event.preventDefault();
    action();
  });
  getControl("previous").addEventListener("click", actions.get("pageup"));
  getControl("next").addEventListener("click", actions.get("pagedown"));
  getControl("save").addEventListener("click", saveMarks);

  classSelect.append(...classes.map((entry) => new Option(`${entry.label} (${entry.crops.length})`)));
  classSelect.hidden = classes.length === 1;
  classSelect.addEventListener("change", () => {
    crops = classes[classSelect.selectedIndex].crops;
    firstIndex = null;
    selectCrop(0);
  });
  // Another tab may show the same crops.
  addEventListener("storage", () => {
    loadMarks();
    render();
  });
  loadMarks();
  render();
}

document.querySelectorAll(".review").forEach(setUpReview);
