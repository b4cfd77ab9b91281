import { Client } from "simpleio-messaging";

export const client = new Client("/messages");

// A hot update of this file would make a second client, so reload the page instead.
import.meta.hot?.accept(() => location.reload());
