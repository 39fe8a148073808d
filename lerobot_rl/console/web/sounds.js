"use strict";

// Each note is a pitch in hertz and a length in seconds.
const TUNES = {
  tick: [[660, 0.07]],
  start: [[660, 0.09], [990, 0.22]],
  takeover: [[880, 0.06], [1175, 0.06], [880, 0.06]],
  handback: [[587, 0.12]],
  reset: [[523, 0.1], [392, 0.14]],
  pause: [[392, 0.1], [392, 0.1]],
  success: [[523, 0.09], [659, 0.09], [784, 0.09], [1047, 0.22]],
  failure: [[330, 0.16], [220, 0.3]],
  rerecord: [[494, 0.08], [370, 0.08], [494, 0.08]],
  fault: [[880, 0.2], [440, 0.2], [880, 0.2], [440, 0.2], [880, 0.2], [440, 0.3]],
};

const sounds = {
  context: null,
  muted: false,
  busyUntil: 0,

  // A browser lets a page make sounds only once it has been touched.
  allow() {
    this.context ??= new AudioContext();
    this.context.resume();
  },

  play(name) {
    if (this.muted || this.context?.state !== "running") return;
    let time = Math.max(this.context.currentTime, this.busyUntil);
    for (const [frequency, seconds] of TUNES[name]) {
      const tone = new OscillatorNode(this.context, { frequency, type: name === "fault" ? "square" : "triangle" });
      const volume = new GainNode(this.context);
      volume.gain.setValueAtTime(0.35, time).exponentialRampToValueAtTime(0.02, time + seconds);
      tone.connect(volume).connect(this.context.destination);
      tone.start(time);
      tone.stop((time += seconds));
    }
    this.busyUntil = time;
  },
};

// The sounds that tell of the change from one state to the next.
function cuesBetween(before, now) {
  const cues = [];
  const isDriving = (state) => ["you", "policy"].includes(state.phase);
  if (now.notice[0] !== before.notice[0]) cues.push(now.notice[1] === "error" ? "failure" : now.notice[1]);
  if (isDriving(now) && (!isDriving(before) || now.episode.steps < before.episode.steps)) cues.push("start");
  else if (now.phase !== before.phase) {
    const cue = { you: "takeover", policy: "handback", paused: "pause", scene: "pause", fault: "fault", offline: "fault" }[now.phase];
    if (cue) cues.push(cue);
    else if (now.phase === "reset" && !cues.length) cues.push("reset");
  }
  if (now.countdown && now.countdown <= 3 && now.countdown !== before.countdown) cues.push("tick");
  if (now.link?.state === "lost" && before.link?.state !== "lost") cues.push("fault");
  return cues;
}
