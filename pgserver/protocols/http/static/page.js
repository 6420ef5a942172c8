// Polls the daemon, and draws what the address asks for.

import { prioritise } from "./attention.js";
import { ask, TokenRefused } from "./daemon.js";
import { byId, write } from "./dom.js";
import { drawJobs } from "./jobs.js";
import { chosenJob, linkTo, place } from "./place.js";
import { drawRank } from "./rank.js";
import { count, plain, span } from "./words.js";

const PERIOD_MS = 1000;

let latest = null;
let heard = null;
let wake = () => {};

function draw() {
  const { jobs: all, inTrouble } = prioritise(latest?.jobs ?? [], latest?.now);
  const chosen = chosenJob();
  const wanted = plain(byId("filter").value.trim());
  const jobs = all.filter((job) => (chosen === undefined ? plain(job.name).includes(wanted) : job.name === chosen));
  drawJobs(jobs, latest?.now, chosen !== undefined || all.length === 1);

  const groups = all.flatMap((job) => job.groups);
  const ranks = groups.reduce((sum, group) => sum + group.size, 0);
  const totals = [count(all.length, "job"), count(groups.length, "group"), count(ranks, "rank")];
  write(byId("totals"), latest ? totals.join(" · ") : "");
  document.title = `${inTrouble ? `(${inTrouble}) ` : ""}${chosen === undefined ? "" : `${chosen} · `}pgcomm`;
  byId("all-jobs").hidden = chosen === undefined;
  byId("filter").hidden = chosen !== undefined;
  byId("empty").hidden = !latest || jobs.length > 0;
  if (latest) write(byId("empty"), whyEmpty(chosen));
}

function whyEmpty(chosen) {
  if (chosen !== undefined) return `There is no job named ${chosen}.`;
  if (latest.jobs.length) return "No job matches the filter.";
  return `No jobs. They appear here as they connect. The daemon started ${span(latest.now - latest.started)} ago.`;
}

async function poll() {
  const status = await ask("status");
  const job = status.jobs.find((each) => each.name === chosenJob());
  if (job?.earlier_endings) {
    const [whole = job] = (await ask("status", { job: job.name, ranks: 0 })).jobs;
    Object.assign(job, { endings: whole.endings, earlier_endings: 0 });
  }
  if (latest && status.instance !== latest.instance) {
    const at = new Date(1000 * status.started).toLocaleTimeString();
    write(byId("restart"), `The daemon restarted at ${at} without its state. It had ${count(latest.jobs.length, "job")}.`);
    byId("restarted").hidden = false;
  }
  [latest, heard] = [status, new Date()];
}

function setPulse(state, text) {
  document.body.dataset.pulse = state;
  write(byId("pulse"), text);
  byId("forget").hidden = !sessionStorage.getItem("token");
}

/** Show the form until it is filled in. Nothing that the last token was allowed to see stays. */
async function signIn() {
  write(byId("refusal"), sessionStorage.getItem("token") ? "The daemon does not know that token." : "");
  sessionStorage.removeItem("token");
  latest = null;
  draw();
  byId("rank").close();
  setPulse("locked", "locked");
  byId("sign-in").hidden = false;
  byId("token").focus();
  await new Promise((resolve) => {
    byId("sign-in").onsubmit = (event) => resolve(event.preventDefault());
  });
  sessionStorage.setItem("token", byId("token").value.trim());
  byId("token").value = "";
  byId("sign-in").hidden = true;
}

/** A hidden tab does not poll: each status asks ranks what they are doing. */
async function nextTurn() {
  await new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, PERIOD_MS);
  });
  if (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

window.onhashchange = () => {
  byId("filter").value = place().filter ?? "";
  draw();
  if (latest) drawRank();
  wake();
};
byId("filter").value = place().filter ?? "";
byId("filter").oninput = () => {
  history.replaceState(null, "", linkTo({ filter: byId("filter").value || undefined }));
  draw();
};
byId("dismiss").onclick = () => (byId("restarted").hidden = true);
byId("forget").onclick = () => {
  sessionStorage.removeItem("token");
  location.reload();
};

for (;;) {
  try {
    await poll();
    draw();
    setPulse("live", `live · ${latest.version}`);
  } catch (error) {
    if (error instanceof TokenRefused) {
      await signIn();
      continue;
    }
    setPulse("lost", error.message + (latest ? `; as of ${heard.toLocaleTimeString()}` : ""));
  }
  drawRank();
  await nextTurn();
}
