// Times and counts, as the page writes them.

const DAY_AND_TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

/** A length or a position, such as 3:05 or 1:02:00. */
export function clock(ms) {
  const seconds = Math.floor(ms / 1000);
  const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60];
  const pad = (number) => String(number).padStart(2, "0");
  return `${hours ? `${hours}:${pad(minutes)}` : minutes}:${pad(seconds % 60)}`;
}

export function inSeconds(ms) {
  return `${(ms / 1000).toFixed(2)} s`;
}

export function dayAndTime(unixS) {
  return DAY_AND_TIME.format(1000 * unixS);
}

export function counted(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

/** A name such as key_pressed, as the start of a sentence. */
export function spelledOut(name) {
  return name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
}
