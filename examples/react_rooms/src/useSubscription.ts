import { useEffect, useEffectEvent, useRef, useState } from "react";
import type { TopicMessage } from "simpleio-messaging";
import { client } from "./client";

/** A state, and the place in a topic up to which it has been built. */
type Progress<State> = { topic: string; position: string | null; state: State };

/** Folds a topic's messages into a state. It starts again from `initial` for another topic, and after `missed`. */
export function useSubscription<State>(
  topic: string,
  reduce: (state: State, message: TopicMessage) => State,
  initial: State,
  { history = 0 } = {},
): State {
  const [shown, setShown] = useState<Progress<State>>({ topic, position: null, state: initial });
  const latest = useRef(shown); // ahead of `shown` until React renders

  // These see the latest `reduce` and `initial`, so neither has to keep its identity between renders.
  const restart = useEffectEvent((topic: string) => {
    setShown((latest.current = { topic, position: null, state: initial }));
  });
  const advance = useEffectEvent((message: TopicMessage) => {
    const state = reduce(latest.current.state, message);
    setShown((latest.current = { topic: message.topic, position: message.position, state }));
  });

  useEffect(() => {
    if (latest.current.topic !== topic) restart(topic);
    const subscription = client.subscribe(topic, advance, { since: latest.current.position, history });
    subscription.addEventListener("missed", () => restart(topic));
    return () => subscription.close();
  }, [topic, history]);

  return shown.topic === topic ? shown.state : initial;
}
