// Added to MLflow's page by `fitgap ui`.
(() => {
  // The UI opens in its view for language models, which shows no runs.
  const KIND = "mlflow.workflowType_v1";
  if (!localStorage.getItem(KIND)) localStorage.setItem(KIND, '"machine_learning"');
  // Its assistant would open over a quarter of the window.
  localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");

  // It writes a saved view's filter into the address, and ignores the view wherever it finds one.
  const reopen = () => {
    const [path, query] = location.hash.split("?");
    const asked = new URLSearchParams(query);
    if (!asked.get("viewStateShareKey")?.startsWith("fitgap-")) return;
    const kept = [...asked].filter(([key]) => /^(workflowType|compareRunsMode|viewState)/.test(key));
    history.replaceState(history.state, "", `${path}?${new URLSearchParams(kept)}`);
  };
  if (["", "#/"].includes(location.hash)) history.replaceState(null, "", FIRST_LINK);
  reopen();
  addEventListener("popstate", reopen);
})();
