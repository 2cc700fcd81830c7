// Keeping the end of a growing conversation in view, until the reader scrolls up.

const NEAR_PIXELS = 4;

/** Returns a function to call after each change. With `always`, it goes to the end in any case. */
export function follower(scroller) {
  let following = true;
  let top = 0;
  function follow(always) {
    following ||= always;
    if (following) scroller.scrollTop = scroller.scrollHeight;
    top = scroller.scrollTop;
  }
  scroller.addEventListener("scroll", () => {
    const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
    following = below < NEAR_PIXELS || (following && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  });
  scroller.addEventListener("load", () => follow(false), { capture: true }); // of an image
  new ResizeObserver(() => follow(false)).observe(scroller); // by a keyboard, or a growing draft
  return follow;
}
