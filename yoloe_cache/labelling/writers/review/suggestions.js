// The crops whose judging would teach most.

const SUGGESTED_CROPS = 30;

// The classes take turns, and no picture gives a second crop before every other has given one.
function suggest(objects) {
  const queues = [...Map.groupBy(objects, one => one.found)].map(([label, own]) => queueOf(label, own));
  const suggested = [];
  for (let turn = 0; turn < SUGGESTED_CROPS; turn++) suggested.push(...queues.flatMap(queue => queue[turn] ?? []));
  return suggested.slice(0, SUGGESTED_CROPS);
}

// Two in three are those that the model is least sure of. The third is its surest, because a fit needs
// accepted examples, and because a confident mistake moves it furthest.
function queueOf(label, objects) {
  const boundary = boundaryOf(label, objects), open = objects.filter(one => !stateOf(one));
  const doubtful = spread(open.toSorted((a, b) => Math.abs(a.score - boundary) - Math.abs(b.score - boundary)));
  const sure = spread(open.sort((a, b) => b.score - a.score)), queue = new Set();
  while (queue.size < doubtful.length) queue.add((queue.size % 3 ? doubtful : sure).find(one => !queue.has(one)));
  return [...queue];
}

// The score at which right turns into wrong, as far as the decisions so far show.
function boundaryOf(label, objects) {
  const judged = objects.filter(({ mark, score }) => mark && score > 0 && score < CORRECTED_SCORE);
  const wrong = judged.filter(one => one.mark === "rejected" || one.label !== label).length;
  if (!wrong || wrong === judged.length) return Math.max(label.threshold, summary.modelConf) * 1000;
  const scores = judged.map(one => one.score).sort((a, b) => a - b);
  return (scores[wrong - 1] + scores[wrong]) / 2;
}

// Frames of one video look alike, so they count as one picture.
function spread(objects) {
  const seen = new Set(), first = [], others = [];
  for (const object of objects) {
    (seen.has(object.frame.name) ? others : first).push(object);
    seen.add(object.frame.name);
    if (first.length === SUGGESTED_CROPS) break;
  }
  return first.concat(others).slice(0, SUGGESTED_CROPS);
}
