// This script applies the saved theme. It is not a module, so that it runs before the first paint.
document.documentElement.dataset.theme = localStorage.getItem("orchestrator-theme") ?? "";
