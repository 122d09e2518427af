// One job's page.

import { jobPath } from "../../core/api.js";
import { jobAddress } from "../../core/router.js";
import { configTab } from "../config-tab.js";
import { tabbedView } from "../tabbed.js";
import { curvesTab } from "./curves.js";
import { epochsTab } from "./epochs.js";
import { filesTab } from "./files.js";
import { header } from "./header.js";
import { logsTab } from "./logs.js";
import { mediaTab } from "./media.js";
import { provenanceTab } from "./provenance.js";
import { speedTab } from "./speed.js";
import { timelineTab } from "./timeline.js";

export const jobView = tabbedView({
  label: "Job",
  pathOf: jobPath,
  addressOf: jobAddress,
  header,
  tabs: [
    { path: "", label: "Curves", open: curvesTab },
    { path: "epochs", label: "Epochs", open: epochsTab },
    { path: "media", label: "Media", open: mediaTab },
    { path: "speed", label: "Speed", open: speedTab },
    { path: "logs", label: "Logs", open: logsTab },
    { path: "timeline", label: "Timeline", open: timelineTab },
    { path: "files", label: "Files", open: filesTab },
    { path: "provenance", label: "Provenance", open: provenanceTab },
    { path: "config", label: "Config", open: configTab(jobPath) },
  ],
});
