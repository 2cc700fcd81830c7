// Drawing less often as a reply grows long: the browser may share its cores with the model.

const LEAST_MILLISECONDS = 50;
const REST_FACTOR = 5;

/** Calls of the result are merged, and `work` runs soon after the last. */
export function throttled(work) {
  let rest = 0;
  let due = false;
  function run() {
    const began = performance.now();
    due = false;
    work();
    rest = REST_FACTOR * (performance.now() - began);
  }
  return () => {
    if (!due) setTimeout(run, Math.max(rest, LEAST_MILLISECONDS));
    due = true;
  };
}
