// The page of one job or sweep: its header, and a tab below it.
//
// A tab is `{path, label, open}`, and `open` is `(root, signal, id) => update`. `update(subject)` is
// called when the tab opens and whenever the subject has changed or is active, so one that stands
// still costs one conditional request.

import { LASTING_PARAMS } from "../charts/settings.js";
import { revalidating, url } from "../core/api.js";
import { h, render } from "../core/dom.js";
import { jobName } from "../core/format.js";
import { childOf, isActive, paceOf, poll } from "../core/poll.js";
import { params, setTitle } from "../core/router.js";
import { showError } from "../ui/notices.js";

/** `pathOf(id)` is in the API and `addressOf(id)` in the dashboard. */
export const tabbedView =
  ({ label, tabs, header, pathOf, addressOf }) =>
  (root, signal, { id, tab: firstPath }) => {
    const getSubject = revalidating(signal);
    const [top, nav, body] = [
      h("header.stack"),
      h("nav.tabs", { "aria-label": label }),
      h("div.stack"),
    ];
    let subject = null;
    let tab = null;

    function drawLinks() {
      const lasting = Object.fromEntries(LASTING_PARAMS.map((name) => [name, params().get(name)]));
      const link = ({ path, label }) => {
        const href = url(addressOf(id) + (path && `/${path}`), lasting);
        return h("a", { href, "aria-current": path === tab.path && "page" }, label);
      };
      render(nav, tabs.map(link));
    }

    function openTab(path = "") {
      tab?.controller.abort();
      const wanted = tabs.find((each) => each.path === path) ?? tabs[0];
      const [notice, panel] = [h("div"), h("div.stack")];
      body.replaceChildren(notice, panel);
      const controller = childOf(signal);
      const update = wanted.open(panel, controller.signal, id);
      const show = async () => {
        if (subject) await update(subject);
        render(notice);
      };
      const refresh = poll(
        controller.signal,
        show,
        () => Infinity,
        (error) => showError(notice, error),
      );
      tab = { path: wanted.path, controller, refresh };
      drawLinks();
    }

    async function load() {
      const fresh = await getSubject(pathOf(id));
      const moved = fresh !== subject || isActive(fresh);
      subject = fresh;
      setTitle(jobName(subject));
      render(top, header(subject, refreshSubject));
      nav.hidden = body.hidden = false;
      if (moved) tab.refresh();
    }

    function refuse(error) {
      nav.hidden = body.hidden = true;
      showError(top, error);
    }

    const refreshSubject = poll(signal, load, () => paceOf([subject]), refuse);
    nav.hidden = true;
    root.append(top, nav, body);
    openTab(firstPath);
    addEventListener("paramschange", drawLinks, { signal });

    return (parts) => {
      if (parts.id !== id) return false;
      openTab(parts.tab);
      return true;
    };
  };
