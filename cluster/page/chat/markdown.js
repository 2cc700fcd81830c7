// A model's Markdown as elements. HTML in it stays text, and an image becomes a link to it.

import { fromTemplate, keyedList } from "../dom.js";
import purify from "../vendor/dompurify-3.5.2/purify.es.mjs";
import MarkdownIt from "../vendor/markdown-it-15.2.2/markdown-it.esm.min.mjs";
import { copyOnClick } from "./copy.js";

const WEB_ADDRESS = /^(https?:\/\/|mailto:)/i;
const ALLOWED = {
  ALLOWED_TAGS: [
    ..."p br hr h1 h2 h3 h4 h5 h6 blockquote ul ol li pre code em strong s a".split(" "),
    ..."table thead tbody tr th td".split(" "),
  ],
  ALLOWED_ATTR: ["href", "title", "start", "align", "data-language"],
  ALLOW_DATA_ATTR: false,
  ALLOW_ARIA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const parser = new MarkdownIt({ breaks: true, linkify: true });
const { escapeHtml } = parser.utils;
parser.linkify.set({ fuzzyLink: false }); // or setup.py would be a link to Paraguay
parser.validateLink = (address) => WEB_ADDRESS.test(address);
Object.assign(parser.renderer.rules, {
  image(tokens, at) {
    const address = tokens[at].attrGet("src");
    return `<a href="${escapeHtml(address)}">${escapeHtml(tokens[at].content || address)}</a>`;
  },
  fence(tokens, at) {
    const { info, content } = tokens[at];
    const language = escapeHtml(info.trim().split(/\s/)[0]);
    return `<pre data-language="${language}"><code>${escapeHtml(content)}</code></pre>`;
  },
  th_open: alignedCell,
  td_open: alignedCell,
});

/** The page's policy forbids the `style` that the parser would write. */
function alignedCell(tokens, at) {
  const side = tokens[at].attrGet("style")?.replace("text-align:", "");
  return `<${tokens[at].tag}${side ? ` align="${side}"` : ""}>`;
}

/** The HTML of each outermost block. */
function blocksOf(text) {
  const references = {};
  const blocks = [];
  for (const token of parser.parse(text, references)) {
    if (token.level === 0 && token.nesting >= 0) blocks.push([]);
    blocks.at(-1).push(token);
  }
  return blocks.map((tokens) => parser.renderer.render(tokens, parser.options, references));
}

function elementsOf(html) {
  const fragment = purify.sanitize(html, ALLOWED);
  for (const link of fragment.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  }
  for (const code of fragment.querySelectorAll("pre")) {
    const [frame, parts] = fromTemplate("code");
    parts.language.textContent = code.dataset.language ?? "";
    copyOnClick(parts.copy, () => code.textContent.replace(/\n$/, ""));
    code.replaceWith(frame);
    frame.append(code);
  }
  for (const wide of fragment.querySelectorAll("pre, table")) wide.tabIndex = 0; // to scroll by keys
  return fragment;
}

function blockView() {
  const node = Object.assign(document.createElement("div"), { dir: "auto" });
  let shown = null;
  const update = ([, html]) => {
    if (html !== shown) node.replaceChildren(elementsOf(html));
    shown = html;
  };
  return { node, update };
}

/** Returns a function that shows text in `parent`. As it grows, only its last block is replaced. */
export function markdownIn(parent) {
  const showBlocks = keyedList(parent, ([place]) => place, blockView);
  let shown = "";
  return (text) => {
    if (text !== shown) showBlocks([...blocksOf(text).entries()]);
    shown = text;
  };
}
