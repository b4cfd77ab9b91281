import { useState } from "react";
import type { TopicMessage } from "simpleio-messaging";
import { client } from "./client";
import { useSubscription } from "./useSubscription";

const SHOWN = 50;
const prepend = (lines: TopicMessage[], line: TopicMessage) => [line, ...lines].slice(0, SHOWN);

export function App() {
  const [topic, setTopic] = useState("room:general");
  const [failure, setFailure] = useState("");
  const lines = useSubscription(topic, prepend, [], { history: SHOWN });

  function say(form: FormData) {
    setFailure("");
    client.send({ topic, text: form.get("text") }, { event: "say" }).catch(error => setFailure(error.message));
  }

  return (
    <>
      <header>
        <h1>Rooms</h1>
        <select aria-label="Room" value={topic} onChange={event => setTopic(event.target.value)}>
          <option value="room:general">General</option>
          <option value="room:random">Random</option>
        </select>
      </header>
      <form action={say}>
        <input name="text" aria-label="Message" placeholder="Say something" autoComplete="off" required />
        <button>Send</button>
      </form>
      <p role="alert">{failure}</p>
      <ul aria-live="polite">{lines.map(line => <li key={line.id}>{line.body}</li>)}</ul>
    </>
  );
}
