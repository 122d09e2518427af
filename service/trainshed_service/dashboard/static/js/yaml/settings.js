// A config's settings, for reading. What is submitted again is written by the service.

const isTree = (value) => value !== null && typeof value === "object";

/** Any value on one line, as YAML would have it but without quotes. */
export function inline(value) {
  if (!isTree(value)) return value === "" ? '""' : String(value);
  if (Array.isArray(value)) return `[${value.map(inline).join(", ")}]`;
  const pairs = Object.entries(value).map(([key, item]) => `${key}: ${inline(item)}`);
  return `{${pairs.join(", ")}}`;
}

/** A list of plain values, such as layer sizes, is one setting. */
function flatten(value, path) {
  if (value === null) return [];
  if (!isTree(value) || (Array.isArray(value) && !value.some(isTree)))
    return [[path, inline(value)]];
  return Object.entries(value).flatMap(([key, item]) => flatten(item, `${path}.${key}`));
}

const known = new WeakMap();

/** Each setting's text by its dotted path, apart from the name and the labels. */
export function settingsOf(config) {
  if (!known.has(config)) {
    const sections = Object.entries(config).filter(([key]) => key !== "name" && key !== "labels");
    known.set(config, new Map(sections.flatMap(([key, value]) => flatten(value, key))));
  }
  return known.get(config);
}

/** The paths of all these configs' settings, and of those in which they differ. */
export function compareSettings(configs) {
  const all = configs.map(settingsOf);
  const paths = [...new Set(all.flatMap((settings) => [...settings.keys()]))].sort();
  const differs = (path) => new Set(all.map((settings) => settings.get(path))).size > 1;
  return { paths, differing: paths.filter(differs) };
}
