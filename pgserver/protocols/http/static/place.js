// What the page shows is in its address, so that a link opens it: #job=train&group=world&rank=3.
// With `all`, the rank's dialog lies over the list of jobs. Without `job` there may be a `filter`.

export function place() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

export function linkTo(parts) {
  return `#${new URLSearchParams(Object.entries(parts).filter(([, value]) => value !== undefined))}`;
}

/** The job that has the page to itself, if one has. */
export function chosenJob() {
  const { job, all } = place();
  return all === undefined ? job : undefined;
}

export function openRank(job, group, rank) {
  location.hash = linkTo({ job, group, rank, all: chosenJob() === undefined ? 1 : undefined, filter: place().filter });
}

export function closeRank() {
  history.replaceState(null, "", linkTo({ job: chosenJob(), filter: place().filter }));
}
