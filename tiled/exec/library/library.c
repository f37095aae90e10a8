/* What `tiled exec` preloads. docs/exec.md says what a program may expect of it.
 *
 * A socket that is *taken* stays the program's own UDP socket, but bound to a private port on
 * loopback. While packets wait in its ring, a one-byte datagram, the *bell*, waits in the socket.
 * So the kernel does all polling, blocking, time-outs, restarts after signals and cancellation.
 *
 * Each part builds on those before it. Locks are taken in the order `registry`, an attachment's
 * own, then the one that it shares with forks. None is held while the program blocks.
 */
#undef _FORTIFY_SOURCE
#include <tiled.h>

#include <dlfcn.h>
#include <ifaddrs.h>
#include <limits.h>
#include <linux/net_tstamp.h>
#include <linux/sockios.h>
#include <netinet/udp.h>
#include <pthread.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <ucontext.h>

#include "real.h"

#include "signals.h"

#include "addresses.h"

#include "model.h"

#include "descriptors.h"

#include "probing.h"

#include "sorting.h"

#include "views.h"

#include "requests.h"

#include "watching.h"

#include "groups.h"

#include "taking.h"

#include "options.h"

#include "receiving.h"

#include "sending.h"

#include "process.h"

#include "calls.h"
