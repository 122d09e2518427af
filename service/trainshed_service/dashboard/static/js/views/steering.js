// The buttons that jobs and sweeps share.

import { send } from "../core/api.js";
import { h } from "../core/dom.js";
import { jobName } from "../core/format.js";
import { hasEnded } from "../core/poll.js";
import { navigate } from "../core/router.js";
import { canSteer } from "../core/session.js";
import { dialog } from "../ui/dialog.js";
import { actionButton } from "../ui/notices.js";
import { selection } from "./selection.js";

/**
 * `words` has the subject's `noun`, the address of its `list`, and what `cancelling` and `deleting`
 * it do. `button(label, action, kind)` makes further ones, which call `action(subject)`.
 */
export function steering(subject, pathOf, words, refresh) {
  const button = (label, action, kind) =>
    actionButton(label, () => action(subject).finally(refresh), kind);
  const post = (verb) => () => send("POST", pathOf(subject.id, `/${verb}`));
  const confirmed = (verb, consequence, action) => {
    const ask = () =>
      dialog({
        title: `${verb} ${jobName(subject)}?`,
        body: h("p", consequence),
        confirm: `${verb} the ${words.noun}`,
        dismiss: "Keep it",
        danger: true,
        action,
      });
    return button(verb, ask, ".danger");
  };

  async function remove() {
    await send("DELETE", pathOf(subject.id));
    selection.set(selection.get().filter((id) => id !== subject.id));
    navigate(words.list);
  }

  if (!canSteer(subject)) return { button };
  return {
    button,
    pauseOrResume: ["paused", "failed"].includes(subject.state)
      ? button("Resume", post("resume"), ".primary")
      : !hasEnded(subject) && subject.pausable !== false && button("Pause", post("pause")),
    cancelOrDelete: hasEnded(subject)
      ? confirmed("Delete", words.deleting, remove)
      : confirmed("Cancel", words.cancelling, post("cancel")),
  };
}
