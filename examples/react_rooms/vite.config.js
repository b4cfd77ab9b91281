import react from "@vitejs/plugin-react";

export default {
  plugins: [react()],
  server: { proxy: { "/messages": `http://127.0.0.1:${process.env.FLASK_RUN_PORT ?? 5000}` } },
};
