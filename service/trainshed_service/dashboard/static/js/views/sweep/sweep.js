// One sweep's page.

import { sweepPath } from "../../core/api.js";
import { sweepAddress } from "../../core/router.js";
import { configTab } from "../config-tab.js";
import { tabbedView } from "../tabbed.js";
import { curvesTab } from "./curves.js";
import { header } from "./header.js";
import { leaderboardTab } from "./leaderboard.js";
import { parametersTab } from "./parameters.js";

export const sweepView = tabbedView({
  label: "Sweep",
  pathOf: sweepPath,
  addressOf: sweepAddress,
  header,
  tabs: [
    { path: "", label: "Leaderboard", open: leaderboardTab },
    { path: "curves", label: "Curves", open: curvesTab },
    { path: "parameters", label: "Parameters", open: parametersTab },
    { path: "config", label: "Config", open: configTab(sweepPath) },
  ],
});
