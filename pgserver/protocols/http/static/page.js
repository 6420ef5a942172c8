// Polls /status and draws it. Text from the daemon enters the page through `write` only, as text.

const PERIOD_MS = 1000;
const PATIENCE_MS = 5000;
const LONG_WAIT_SECONDS = 5;
const MOODS = ["failing", "held-up", "well", "over"];
const FAILED_STATES = ["dead", "blamed", "silent", "disconnected"];

const byId = (id) => document.getElementById(id);
let latest = null;
let inspected = null;

// Changing the page in place, so that a selection or the focus survives each poll

function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function fill(root, texts) {
  for (const [name, text] of Object.entries(texts)) write(root.querySelector(`.${name}`), text);
}

/** Give `parent` one copy of a template for each item, keeping the copies whose key is still there. */
function mirror(parent, template, items, keyOf, draw) {
  const unused = new Map([...parent.children].map((child) => [child.key, child]));
  const children = items.map((item, index) => {
    const key = keyOf(item, index);
    const child = unused.get(key) ?? byId(template).content.firstElementChild.cloneNode(true);
    unused.delete(key);
    child.key = key;
    draw(child, item);
    return child;
  });
  for (const child of unused.values()) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

const byPosition = (_, index) => index;

// Words

function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

function span(seconds) {
  for (const [unit, length] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * length) return `${Math.round(seconds / length)} ${unit}`;
  }
  return `${Math.max(0, seconds).toFixed(seconds < 10 ? 1 : 0)} s`;
}

function* eachRank(ranges) {
  for (const run of ranges.split(",").filter(Boolean)) {
    const [first, last = first] = run.split("-").map(Number);
    for (let rank = first; rank <= last; rank++) yield rank;
  }
}

// What deserves a look

function mood(group) {
  const some = (test) => group.cohorts.some(test);
  if (group.state === "ended") return "over";
  if (some((cohort) => FAILED_STATES.includes(cohort.state))) return "failing";
  const stuck = some((cohort) => cohort.state === "waiting" && cohort.operation?.age >= LONG_WAIT_SECONDS);
  return stuck || group.state !== "live" ? "held-up" : "well";
}

function phase(group) {
  if (group.state === "ended") return `ended ${span(group.ago)} ago`;
  return group.state === "live" && mood(group) !== "well" ? "held up" : group.state;
}

function urgency(job) {
  const moods = job.groups.map(mood);
  return Math.min(MOODS.length, ...moods.map((each) => MOODS.indexOf(each)));
}

/** A group that failed and whose processes are gone is drawn like one that is still there. */
function remains(job, now) {
  const last = new Map(job.endings.map((ending) => [ending.group, ending]));
  for (const group of job.groups) last.delete(group.name);
  return [...last.values()].filter((ending) => ending.ranks).map((ending) => ({
    name: ending.group,
    state: "ended",
    generation: ending.generation,
    size: ending.size,
    verdict: ending.message,
    cohorts: [{ state: "blamed", ranks: ending.ranks }],
    ago: now - ending.at,
  }));
}

// Drawing

function drawStatus() {
  const all = latest?.jobs ?? [];
  const wanted = byId("filter").value.trim().toLowerCase();
  const jobs = all.filter((job) => job.name.toLowerCase().includes(wanted));
  jobs.sort((one, other) => urgency(one) - urgency(other));
  mirror(byId("jobs"), "job", jobs, (job) => job.name, drawJob);

  const groups = all.flatMap((job) => job.groups);
  const ranks = groups.reduce((sum, group) => sum + group.size, 0);
  const troubled = groups.filter((group) => mood(group) !== "well").length;
  const totals = [count(all.length, "job"), count(groups.length, "group"), count(ranks, "rank")];
  write(byId("totals"), latest ? totals.join(" · ") : "");
  document.title = troubled ? `(${troubled}) pgcomm` : "pgcomm";
  byId("empty").hidden = !latest || jobs.length > 0;
  write(byId("empty"), all.length ? "No job matches the filter." : "No jobs. They appear here as they connect.");
}

function drawJob(element, job) {
  fill(element, { name: job.name, facts: `${count(job.clients, "client")} · ${count(job.keys, "key")}` });
  const ended = remains(job, latest.now);
  const groups = [...job.groups, ...ended];
  mirror(element.querySelector(".groups"), "group", groups, (group) => group.name, (child, group) =>
    drawGroup(child, job, group),
  );
  const isDrawn = (ending) => groups.some((group) => group.name === ending.group && group.generation === ending.generation);
  const endings = job.endings.filter((ending) => !isDrawn(ending)).reverse();
  mirror(element.querySelector(".endings"), "ending", endings, byPosition, (child, ending) =>
    fill(child, {
      when: `${ending.group}, generation ${ending.generation}, ended ${span(latest.now - ending.at)} ago`,
      message: ending.message,
    }),
  );
}

function drawGroup(element, job, group) {
  const facts = [
    group.generation !== null && `generation ${group.generation}`,
    group.size && count(group.size, "rank"),
    group.commits && count(group.commits, "commit"),
  ];
  element.dataset.mood = mood(group);
  fill(element, {
    name: group.name,
    facts: facts.filter(Boolean).join(" · "),
    phase: phase(group),
    verdict: group.verdict,
  });
  const hasMembers = group.state === "live" || group.state === "regrouping";
  const choose = hasMembers ? (rank) => inspect({ job: job.name, group: group.name, rank }) : null;
  drawGrid(element.querySelector(".grid"), group, choose);
  mirror(element.querySelector(".cohorts"), "cohort", group.cohorts, byPosition, (row, cohort) =>
    drawCohort(row, cohort, choose),
  );
}

function drawGrid(grid, group, choose) {
  if (grid.childElementCount !== group.size) {
    grid.dataset.scale = group.size <= 64 ? "few" : group.size <= 1536 ? "many" : "vast";
    grid.replaceChildren();
    for (let rank = 0; rank < group.size; rank++) {
      grid.appendChild(document.createElement("i")).dataset.rank = rank;
    }
  }
  const states = new Array(group.size).fill("left");
  for (const cohort of group.cohorts) {
    for (const rank of eachRank(cohort.ranks)) states[rank] = cohort.state;
  }
  [...grid.children].forEach((cell, rank) => {
    if (cell.dataset.state !== states[rank]) {
      cell.dataset.state = states[rank];
      cell.title = `rank ${rank}: ${states[rank]}`;
    }
  });
  grid.classList.toggle("inspectable", Boolean(choose));
  grid.onclick = ({ target }) => target.dataset.rank && choose?.(Number(target.dataset.rank));
}

function drawCohort(row, cohort, choose) {
  const step = cohort.operation;
  row.querySelector(".swatch").dataset.state = cohort.state;
  fill(row, {
    state: cohort.state,
    ranks: `${/\D/.test(cohort.ranks) ? "ranks" : "rank"} ${cohort.ranks}`,
    operation: step ? `${cohort.state === "waiting" ? "in" : "after"} ${step.title}` : "",
    age: step ? span(step.age) : "",
    site: step?.site ?? "",
  });
  const button = row.querySelector(".ranks");
  button.disabled = !choose;
  button.onclick = () => choose(cohort.first.rank);
}

function drawRank(member, facts, stacks) {
  const steps = [
    ...(member?.history ?? []).map((step) => [step, `finished ${step.title}`, `called ${span(step.age)} ago`]),
    ...(member?.waiting ?? []).map((step) => [step, `waiting in ${step.title}`, `for ${span(step.age)}`]),
  ];
  write(byId("rank-facts"), facts);
  mirror(byId("steps"), "step", steps, byPosition, (row, [step, operation, age]) => {
    const shown = Object.entries(step.arguments).filter(([name]) => !["operation", "label", "tag"].includes(name));
    fill(row, { operation, age, arguments: shown.map((pair) => pair.join("=")).join(" "), site: step.site });
  });
  byId("stacks").hidden = !stacks;
  write(byId("stacks"), member?.stacks ?? "This rank sent no stacks.");
}

// Talking to the daemon

class TokenRefused extends Error {}

async function fetchStatus(parameters = {}) {
  const token = sessionStorage.getItem("token");
  // A header holds bytes, one to a character.
  const headers = token ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
  const address = `status?${new URLSearchParams(parameters)}`;
  const response = await fetch(address, { headers, signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => {
    throw new Error("the daemon does not answer");
  });
  if (response.status === 401) throw new TokenRefused("the daemon does not know this token");
  if (!response.ok) throw new Error((await response.text()).trim());
  return response.json();
}

async function inspect(choice, stacks = false) {
  const request = (inspected = { ...choice });
  write(byId("rank-name"), `Rank ${choice.rank} of ${choice.job} / ${choice.group}`);
  if (!byId("rank").open) {
    drawRank(null, "asking…", false);
    byId("rank").showModal();
  }
  try {
    const status = await fetchStatus({ job: choice.job, ranks: choice.rank, stacks: Number(stacks) });
    const member = status.jobs[0]?.groups.find((group) => group.name === choice.group)?.ranks[0];
    if (!member) throw new Error("this rank is gone");
    const facts = `${member.fate ?? member.state} · ${member.host} · pid ${member.pid}`;
    if (request === inspected) drawRank(member, facts, stacks);
  } catch (error) {
    if (request === inspected) drawRank(null, error.message, false);
  }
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
  drawStatus();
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
  await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
  if (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

byId("filter").oninput = drawStatus;
byId("close").onclick = () => byId("rank").close();
byId("show-stacks").onclick = () => inspect(inspected, true);
byId("forget").onclick = () => {
  sessionStorage.removeItem("token");
  location.reload();
};

let heard = null;
for (;;) {
  try {
    latest = await fetchStatus();
    heard = new Date();
    drawStatus();
    setPulse("live", `live · ${latest.version}`);
  } catch (error) {
    if (error instanceof TokenRefused) {
      await signIn();
      continue;
    }
    setPulse("lost", error.message + (latest ? `; as of ${heard.toLocaleTimeString()}` : ""));
  }
  await nextTurn();
}
