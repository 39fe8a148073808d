"use strict";

const KEYS = { enter: "start", y: "success", n: "failure", r: "rerecord", p: "pause", q: "stop", " ": "takeover", x: "correct" };
const PATIENCE = 3000; // milliseconds without a state, after which what is shown can no longer be trusted
const RETRY = 1000;

const link = { socket: null, state: null, heardAt: performance.now(), noticeTimer: 0 };
const press = (id) => byId(id).hidden || byId(id).click();
const driving = new Driving(send, press);

// A move that would have to queue is dropped, since it would arrive too late to be meant.
function send(message, { droppable = false } = {}) {
  const socket = link.socket;
  if (socket?.readyState === WebSocket.OPEN && !(droppable && socket.bufferedAmount > 500)) socket.send(JSON.stringify(message));
}

const isFinal = () => ["ended", "fault"].includes(link.state?.phase);

function connect() {
  const socket = (link.socket = new WebSocket(`ws://${location.host}/${served("live")}`));
  socket.binaryType = "arraybuffer";
  socket.onopen = () => send({ pictures: true });
  socket.onmessage = async ({ data }) => {
    link.heardAt = performance.now();
    if (typeof data === "string") return take(JSON.parse(data));
    await showPictures(data).finally(() => requestAnimationFrame(() => send({ pictures: true })));
  };
  socket.onclose = ({ reason }) => {
    if (isFinal()) return;
    goOffline(reason);
    setTimeout(connect, RETRY);
  };
}

function take(state) {
  const before = link.state;
  link.state = state;
  driving.isOn = state.teleop === "browser" && state.may_drive;
  showState(state);
  if (isFinal()) link.socket.close();
  if (!before) return;
  for (const cue of cuesBetween(before, state)) sounds.play(cue);
  if (state.notice[0] !== before.notice[0]) showNotice(...state.notice.slice(1));
}

function goOffline(reason) {
  const note = reason || "No word from the program, so this page cannot see or stop the robot. Check its terminal.";
  const offline = { phase: "offline", note, countdown: null };
  if (link.state) take({ ...link.state, ...offline });
  else showBanner(offline);
}

function showNotice(kind, text) {
  Object.assign(setText("notice", text), { className: kind, hidden: false });
  clearTimeout(link.noticeTimer);
  link.noticeTimer = setTimeout(() => (byId("notice").hidden = true), kind === "error" ? 6000 : 2000);
}

for (const id of ["start", "success", "failure", "rerecord", "pause", "stop"]) byId(id).onclick = () => send({ press: id });
byId("takeover").onclick = () => send({ press: link.state.phase === "you" ? "give" : "take" });
byId("correct").onclick = () => send({ correct: link.state.last.number, success: !link.state.last.success });
byId("sound").onclick = () => {
  sounds.muted = !sounds.muted;
  setText("sound", sounds.muted ? "Sound off" : "Sound on");
};

addEventListener("click", (event) => {
  sounds.allow();
  event.target.closest("button")?.blur();
});
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  sounds.allow();
  const id = KEYS[event.key.toLowerCase()];
  const isForButton = ["Enter", " "].includes(event.key) && event.target.matches?.("button"); // reached with Tab
  if (driving.keyDown(event)) event.preventDefault();
  else if (id && !isForButton) {
    event.preventDefault();
    if (!event.repeat) press(id);
  }
});
setInterval(() => link.state && !isFinal() && performance.now() - link.heardAt > PATIENCE && goOffline(), RETRY);
connect();
