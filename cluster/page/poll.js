// Looking at the server again and again, but only while someone looks at the result.

/** Runs `look` whenever `element` comes into view, and then with pauses of `seconds`. */
export function poll(element, seconds, look) {
  let wake = () => {};
  document.addEventListener("visibilitychange", () => wake());
  new MutationObserver(() => wake()).observe(element, { attributeFilter: ["hidden"] });
  (async () => {
    for (;;) {
      if (!document.hidden && !element.hidden) await look().catch(reportError);
      await new Promise((resolve) => {
        wake = resolve;
        setTimeout(resolve, 1000 * seconds);
      });
    }
  })();
}
