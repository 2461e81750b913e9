// A redirect keeps the fragment, so signing in leads on to the page that was asked for.
document.forms[0].action += location.hash;
