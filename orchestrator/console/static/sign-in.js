// This script keeps the URL's fragment through signing in, so that the operator arrives at the page they asked for.
document.forms[0].action += location.hash;
