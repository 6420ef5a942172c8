// The list of jobs, each with its groups and endings.

import { groupsOf, messageOf, mood } from "./attention.js";
import { byId, byPosition, fill, mirror, write } from "./dom.js";
import { drawGrid } from "./grid.js";
import { linkTo, openRank } from "./place.js";
import { drawTimeline } from "./timeline.js";
import { count, eachRank, nameRanks, percent, span } from "./words.js";

const STEADY_MS = 60_000;
const SHORT_OF_CPU = 0.1;

/** With `close`, the groups' timelines are drawn too. */
export function drawJobs(jobs, now, close) {
  mirror(byId("jobs"), "job", jobs, (job) => job.name, (element, job) => drawJob(element, job, now, close));
  keepHeights([...byId("jobs").querySelectorAll(".group")]);
}

function drawJob(element, job, now, close) {
  fill(element, { name: job.name, facts: `${count(job.clients, "client")} · ${count(job.keys, "key")}` });
  const groups = groupsOf(job, now);
  mirror(element.querySelector(".groups"), "group", groups, (group) => group.name, (child, group) =>
    drawGroup(child, job, group, close),
  );
  const isDrawn = (ending) => groups.some((group) => group.name === ending.group && group.generation === ending.generation);
  const endings = job.endings.filter((ending) => !isDrawn(ending)).reverse();
  mirror(element.querySelector(".endings"), "ending", endings, byPosition, (child, ending) =>
    fill(child, {
      when: `${ending.group}, generation ${ending.generation}, ended ${span(now - ending.at)} ago`,
      message: messageOf(ending),
    }),
  );
  const earlier = element.querySelector(".earlier");
  earlier.hidden = !job.earlier_endings;
  write(earlier, count(job.earlier_endings, "earlier ending"));
  element.querySelector(".more").hidden = close || !job.groups.some((group) => group.state === "live");
  for (const link of element.querySelectorAll("a")) link.href = linkTo({ job: job.name });
}

function drawGroup(element, job, group, close) {
  const facts = [
    group.generation !== null && `generation ${group.generation}`,
    group.size && count(group.size, "rank"),
    group.commits && count(group.commits, "commit"),
    group.time && `waiting ${percent(group.time.waiting)} of the time`,
    group.time?.starved >= SHORT_OF_CPU && `${group.time.starved_host} is short of CPU`,
  ];
  element.dataset.mood = mood(group);
  fill(element, {
    name: group.name,
    facts: facts.filter(Boolean).join(" · "),
    phase: phase(group),
    verdict: group.verdict,
  });
  const choose = (rank) => openRank(job.name, group.name, rank);
  drawGrid(element.querySelector(".grid"), group, choose);
  drawTimeline(element.querySelector(".timeline"), close && group.state === "live" && job, group, choose);
  mirror(element.querySelector(".cohorts"), "cohort", group.cohorts, byPosition, (row, cohort) =>
    drawCohort(row, cohort, choose),
  );
}

function phase(group) {
  if (group.ending) return `${group.state} ${span(group.ago)} ago`;
  if (group.state !== "live") return group.state;
  return { well: "live", slow: "slowed down", idle: `idle for ${span(group.idle)}` }[mood(group)] ?? "held up";
}

function drawCohort(row, cohort, choose) {
  const step = cohort.operation;
  row.querySelector(".swatch").dataset.state = cohort.state;
  fill(row, {
    state: cohort.state,
    ranks: nameRanks(cohort.ranks),
    operation: step ? `${cohort.state === "waiting" ? "in" : "after"} ${step.title}` : (cohort.fate ?? ""),
    age: step ? span(step.age) : "",
    site: step?.site ?? "",
  });
  row.querySelector(".ranks").onclick = () => choose(eachRank(cohort.ranks).next().value);
}

/** Rows come and go with each step of a job. A card shrinks only after a while, so that those below stay put. */
function keepHeights(cards) {
  const sizes = cards.map((card) => card.firstElementChild.getBoundingClientRect());
  cards.forEach((card, index) => {
    const { width, height } = sizes[index];
    const layout = `${width} ${card.querySelector(".timeline").hidden}`;
    const kept = card.kept;
    if (!kept || height >= kept.height || layout !== kept.layout || performance.now() - kept.at > STEADY_MS) {
      card.kept = { layout, height, at: performance.now() };
      card.style.minHeight = `${height}px`;
    }
  });
}
