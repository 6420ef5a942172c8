// A group's ranks as a grid. It is one stop for the Tab key, and the arrow keys move within it.

import { eachRank } from "./words.js";

export function drawGrid(grid, group, choose) {
  if (grid.childElementCount !== group.size) build(grid, group.size);
  const states = new Array(group.size).fill("left");
  for (const cohort of group.cohorts) {
    for (const rank of eachRank(cohort.ranks)) states[rank] = cohort.state;
  }
  const stragglers = new Set(group.stragglers.map((each) => each.rank));
  [...grid.children].forEach((cell, rank) => {
    const title = `rank ${rank}: ${states[rank]}${stragglers.has(rank) ? ", a straggler" : ""}`;
    if (cell.title !== title) {
      cell.title = cell.ariaLabel = title;
      cell.dataset.state = states[rank];
      cell.classList.toggle("straggler", stragglers.has(rank));
    }
  });
  grid.onclick = ({ target }) => target.dataset.rank && choose(Number(target.dataset.rank));
}

function build(grid, size) {
  grid.dataset.scale = size <= 64 ? "few" : size <= 1536 ? "many" : "vast";
  grid.replaceChildren();
  for (let rank = 0; rank < size; rank++) {
    const cell = grid.appendChild(document.createElement("i"));
    cell.dataset.rank = rank;
    cell.role = "button";
    cell.tabIndex = rank ? -1 : 0;
  }
  grid.onkeydown = (event) => move(grid, event);
}

function move(grid, event) {
  const cells = grid.children;
  const rank = Number(event.target.dataset.rank);
  const row = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -row, ArrowDown: row, Home: -rank, End: cells.length - 1 - rank };
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "Enter" || event.key === " ") {
    event.target.click();
  } else if (event.key in steps) {
    const next = cells[rank + steps[event.key]] ?? event.target;
    grid.querySelector('[tabindex="0"]').tabIndex = -1;
    next.tabIndex = 0;
    next.focus();
  } else {
    return;
  }
  event.preventDefault();
}
