"""The HTTP server. The modules at this level are plumbing that knows no API's shapes.

`launch` runs the process and `app` assembles the application. A request arrives on a `connection`,
passes `gate`, is parsed by `bodies`, is started by `generation` and is answered by `delivery`.
One that only wants a prompt's tokens goes to `tokenizing` instead.
`apis` has one folder for each API that is served, and `monitor` has what an operator looks at.

This package may import `service` and anything below it. Only `cli` imports it.
"""
