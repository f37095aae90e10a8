/* What `tiled exec` preloads. docs/exec.md says what a program may expect of it.
 *
 * A program's socket is its real one, bound by the kernel, and all that it sends leaves by the
 * kernel. The library shows it to the daemon, which may then steer the fast path's datagrams to a
 * ring. Such a socket is *served*: a receive takes the older of the ring's next datagram and the
 * kernel's, and a wait also watches the ring's doorbells. To *hand it back* is to stop the
 * steering.
 *
 * A configured channel's port is the daemon's. There the program's socket is a *stand-in*: it has
 * the address and the options but not the port, the kernel neither fills it nor sends from it, and
 * both directions go by rings.
 *
 * Each part builds on those before it. Locks are taken in the order `registry`, a socket's own,
 * then the one that it shares with other processes. None is held while the program blocks.
 */
#undef _FORTIFY_SOURCE
#include <tiled.h>

#include <dirent.h>
#include <dlfcn.h>
#include <ifaddrs.h>
#include <limits.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/net_tstamp.h>
#include <linux/seccomp.h>
#include <linux/sock_diag.h>
#include <linux/sockios.h>
#include <netinet/udp.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/select.h>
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

#include "readiness.h"

#include "requests.h"

#include "serving.h"

#include "options.h"

#include "binding.h"

#include "polling.h"

#include "epolling.h"

#include "receiving.h"

#include "sending.h"

#include "passing.h"

#include "seccomp.h"

#include "process.h"

#include "calls.h"
