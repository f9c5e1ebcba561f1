"""The HTTP server. The modules at this level are plumbing that knows no API's shapes.

`launch` runs the process and `app` assembles the application. A request arrives on a `connection`,
passes `gate`, is parsed by `bodies`, gets its model from `models`, is started by `generation` and
is answered by `delivery`. Others go to `encoding` for vectors, or to `tokenizing` for tokens.
`apis` has one folder for each API that is served, and `monitor` has what an operator looks at.

This package may import `service` and anything below it. Only `cli` imports it.
"""
