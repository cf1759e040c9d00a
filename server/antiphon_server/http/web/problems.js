// What can go wrong, and what the user can do about it.

const SERVER_ADVICE = {
  server_full: ["The server is full", "Press Start again when another caller has left, or raise --max-sessions."],
  server_starting: ["The server is still loading", "The first run downloads its models. This message goes away when it is ready."],
  server_shutting_down: ["The server is shutting down", "Press Start when it is back."],
  engine_unavailable: ["The engine is down", "Press Start again in a moment. The server's log gives the cause."],
  unsupported_transport: ["This server takes no WebRTC calls", "Turn WebRTC off in the settings, and press Start."],
  recording_off: ["This server records no calls", "Start it with --record FOLDER, and each call will be kept and shown here."],
  call_not_found: ["There is no such call", "It was deleted, it has expired, or it belongs to another key."],
  session_resume_expired: ["The conversation could not be resumed", "It had ended on the server. Press Start to begin a new one."],
};

export class Problem extends Error {
  constructor(title, advice, code = "") {
    super(title);
    this.advice = advice;
    this.code = code;
  }
}

/** From the `error` object of an event or an HTTP response. */
export function serverProblem({ code, message }) {
  const known = Object.hasOwn(SERVER_ADVICE, code);
  const [title, advice] = known ? SERVER_ADVICE[code] : ["The server reported an error", message];
  return new Problem(title, advice, code);
}

export function endedByServer(reason = "") {
  return new Problem("The server ended the conversation", `${reason} Press Start to begin a new one.`, "call_ended");
}

export function unreachable() {
  const advice = "Check that it is running, and that any proxy passes WebSockets. Then try again.";
  return new Problem("The server cannot be reached", advice, "unreachable");
}

export function insecureOrigin() {
  return new Problem(
    "This address is not secure",
    "Browsers allow the microphone only on HTTPS or localhost. Put an HTTPS proxy in front of the " +
      "server, or forward its port with ssh -L and open localhost. Audio files work here as it is.",
  );
}

/** From the error of `getUserMedia`. Its code is the device's name. */
export function deviceProblem(device, error) {
  switch (error.name) {
    case "NotAllowedError":
      return new Problem(
        `The ${device} was refused`,
        `Allow the ${device} for this site, from the icon beside the address, and in the ` +
          "system's privacy settings. Then try again.",
        device,
      );
    case "NotFoundError":
      return new Problem(`No ${device} was found`, "Connect one and try again.", device);
    default:
      return new Problem(
        `The ${device} could not be opened`,
        `Close other programs that use it, and try again. (${error.message})`,
        device,
      );
  }
}
