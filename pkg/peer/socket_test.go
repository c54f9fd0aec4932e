package peer

import (
	"crypto/rand"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func serveNewFile(t *testing.T, user int) (*fileServer, FileRef) {
	t.Helper()
	file, fileRef, err := newAnonymousFile(0)
	require.NoError(t, err)
	server, err := serveFile(file, user)
	require.NoError(t, err)
	return server, fileRef
}

func openFiles(t *testing.T) int {
	t.Helper()
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(entries)
}

func TestEveryClientGetsTheFileUntilTheServerCloses(t *testing.T) {
	before := openFiles(t)
	server, fileRef := serveNewFile(t, os.Geteuid())
	var clients sync.WaitGroup
	for range 255 {
		clients.Go(func() {
			file, err := fetchFile(server.name, os.Geteuid(), time.Minute)
			if assert.NoError(t, err) {
				var status unix.Stat_t
				assert.NoError(t, unix.Fstat(int(file.Fd()), &status))
				assert.Equal(t, fileRef.Inode, status.Ino)
				assert.NoError(t, file.Close())
			}
		})
	}
	clients.Wait()
	require.NoError(t, server.close())
	_, err := fetchFile(server.name, os.Geteuid(), time.Minute)
	require.ErrorContains(t, err, "connection refused; ranks must run in the same network namespace")
	assert.Equal(t, before, openFiles(t))
}

func TestEachEndRefusesAnotherUser(t *testing.T) {
	server, _ := serveNewFile(t, os.Geteuid()+1)
	_, err := fetchFile(server.name, os.Geteuid(), time.Minute)
	require.ErrorContains(t, err, "no descriptor came")
	_, err = fetchFile(server.name, os.Geteuid()+1, time.Minute)
	require.ErrorContains(t, err, "but they must be the same")
	require.NoError(t, server.close())
}

func TestAStalledServerIsGivenUp(t *testing.T) {
	listener, err := newSocket()
	require.NoError(t, err)
	name := "@moego-test-" + rand.Text()
	require.NoError(t, unix.Bind(listener, &unix.SockaddrUnix{Name: name}))
	require.NoError(t, unix.Listen(listener, 0))
	_, err = fetchFile(name, os.Geteuid(), 50*time.Millisecond)
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	_, err = fetchFile(name, os.Geteuid(), 50*time.Millisecond) // the first has filled its queue
	require.Error(t, err)
	require.NoError(t, unix.Close(listener))
}
