for (const slider of document.querySelectorAll(".slider input")) {
  const section = slider.closest("section");
  const boxes = [...section.querySelectorAll("[data-score]")];
  const getLabel = (box) => box.querySelector("title").textContent;
  const updateBoxes = () => {
    // The slider keeps fewer digits than the scores, so its limits need a tolerance.
    const threshold = slider.valueAsNumber - 1e-9 * Math.abs(slider.valueAsNumber);
    const uncheckedInputs = [...section.querySelectorAll(".legend input:not(:checked)")];
    const hiddenLabels = uncheckedInputs.map((input) => input.parentNode.textContent);
    let visibleCount = 0;
    for (const box of boxes) {
      const visible = Number(box.dataset.score) >= threshold && !hiddenLabels.includes(getLabel(box));
      box.style.display = visible ? "" : "none";
      visibleCount += visible;
    }
    const score = Number(slider.valueAsNumber.toPrecision(4));
    section.querySelector("output").value = `${score}: ${visibleCount} of ${boxes.length} boxes`;
  };
  section.addEventListener("input", updateBoxes);
  updateBoxes();
}
