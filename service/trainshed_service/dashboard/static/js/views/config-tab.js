// A job's or a sweep's config, in the YAML that the service writes.

import { get, saveText, url } from "../core/api.js";
import { h, render } from "../core/dom.js";
import { codeLines } from "../ui/editor.js";
import { toastError } from "../ui/notices.js";

export const configTab = (pathOf) => (root, signal, id) => {
  const code = h("div");
  let [yaml, version] = ["", null];

  async function load() {
    yaml = await get(url(pathOf(id, "/config"), { defaults: defaults.checked }), signal);
    render(code, h("div.card.code", h("div", codeLines(yaml.trimEnd()))));
  }

  const defaults = h("input", { type: "checkbox", onchange: () => load().catch(toastError) });
  const onclick = () => saveText([yaml], `${id}.yaml`);
  const save = h("button.push", { type: "button", onclick }, "Download YAML");
  root.append(h("div.toolbar", h("label.toggle", defaults, "Show defaults"), save), code);

  return async ({ name, labels }) => {
    const changeable = JSON.stringify([name, labels]);
    if (changeable !== version) await load();
    version = changeable;
  };
};
