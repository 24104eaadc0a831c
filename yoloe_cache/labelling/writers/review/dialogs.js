// The forms of the served page: adding, editing and choosing a class, and exporting.

const MAX_PICKER_CLASSES = 100; // Typing finds the rest.

// A refusal is shown in the form, which keeps what was typed.
async function submit(form, action) {
  form.querySelector(".error").textContent = "";
  try {
    await action();
  } catch (error) {
    form.querySelector(".error").textContent = error.message;
  }
}

function openDialog(dialog) {
  dialog.querySelector(".error").textContent = "";
  dialog.querySelector(".cancel").onclick = () => dialog.close();
  dialog.showModal();
}

byId("add-class").onsubmit = async event => {
  event.preventDefault();
  const field = byId("search"), name = field.value.trim();
  field.value = "";
  try {
    await folder.changeClasses("POST", { name });
    viewer.tool.label = folder.labels.at(-1);
    if (viewer.isOpen) byId("viewer").focus();
    else if (view.label) showAllClasses();
  } catch (error) {
    field.value ||= name;
    report(error);
  }
};

function editClass({ name, prompts }) {
  const dialog = byId("class-dialog"), form = byId("class-form");
  byId("class-name").value = name;
  const shownPrompts = byId("class-prompts").value = prompts.join("\n");
  form.onsubmit = event => {
    event.preventDefault();
    const rename = byId("class-name").value.trim(), typed = byId("class-prompts").value, change = { name };
    if (rename !== name) change.rename = rename;
    if (typed !== shownPrompts) change.prompts = typed.split("\n").map(line => line.trim()).filter(Boolean);
    submit(form, async () => {
      if (Object.keys(change).length > 1) await folder.changeClasses("PATCH", change);
      dialog.close();
    });
  };
  byId("remove-class").onclick = () => submit(form, async () => {
    await folder.changeClasses("DELETE", { name });
    dialog.close();
    say(`Removed ${name}. Your boxes come back if you add it again.`);
  });
  openDialog(dialog);
}

function pickLabel(onPick) {
  const dialog = byId("picker"), search = byId("picker-search"), list = byId("picker-classes");
  search.oninput = () => {
    const sought = search.value.trim().toLowerCase(), isExact = ({ name }) => name.toLowerCase() === sought;
    const matching = folder.labels.filter(({ name }) => name.toLowerCase().includes(sought));
    const shown = matching.sort((a, b) => isExact(b) - isExact(a)).slice(0, MAX_PICKER_CLASSES);
    list.replaceChildren(...shown.map(label => classChip(label, {
      onclick(event) {
        ignoreSecondClick(event);
        dialog.close();
        onPick(label);
      },
    })));
  };
  search.onkeydown = event => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    list.firstChild?.click();
  };
  search.value = "";
  search.oninput();
  dialog.showModal();
}

function showExport({ formats, total, finished, classes, export: job }) {
  if (!byId("formats").elements.length) {
    byId("formats").append(...formats.map(value =>
      html("label", {}, html("input", { type: "checkbox", name: "format", value, checked: value === "yolo" }), ` ${value}`)));
  }
  setText(byId("export-all"), `All ${total.toLocaleString("en")}, with the model's suggestions as labels`);
  setText(byId("export-finished"), `Only the ${counted(finished, "finished")}`);
  byId("open-export").disabled = !classes.length;
  byId("export").disabled = Boolean(job?.running);
  const status = !job ? "" : job.running ? `Exporting: ${share(job.done, job.total)}`
    : job.error ? `The last export failed: ${job.error}` : `Last export: ${job.files.join(", ")} in ${job.folder}`;
  setText(byId("export-status"), status);
}

byId("open-export").onclick = () => openDialog(byId("export-dialog"));
byId("export-form").onsubmit = event => {
  event.preventDefault();
  const fields = new FormData(event.target);
  submit(event.target, () => folder.export(fields.getAll("format"), fields.get("which") === "finished"));
};
