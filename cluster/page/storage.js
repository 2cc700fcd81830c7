// Servers below two paths of one origin share its storage, but not their keys or conversations.

const root = location.pathname.replace(/\/(v1\/)+$/, "/");

export const ownName = (name) => `moeray:${root}${name}`;
