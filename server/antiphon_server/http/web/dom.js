export function byId(id) {
  return document.getElementById(id);
}

/** Strings among the children become text, never markup. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}
