package peer

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A GPU's memory cannot be opened through /proc, so its descriptor is passed over a Unix socket. The socket is abstract,
// which leaves nothing behind when a process dies. Such a socket has no permissions, so each end checks the other's user.
// The package net is not used, because it would link the core to the C library's resolver.

const retryPause = 5 * time.Millisecond

// fileServer gives a file's descriptor to each process of one user that connects.
type fileServer struct {
	name           string
	listener, file *os.File
	user           int
	stopped        chan struct{}
}

func newSocket() (int, error) {
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	return socket, os.NewSyscallError("socket", err)
}

// serveFile takes the file, and closes it if it fails.
func serveFile(file *os.File, user int) (*fileServer, error) {
	socket, err := newSocket()
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	name := "@moego-" + rand.Text()
	if err = unix.Bind(socket, &unix.SockaddrUnix{Name: name}); err == nil {
		err = unix.Listen(socket, unix.SOMAXCONN)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("listening on a Unix socket: %w", err), unix.Close(socket), file.Close())
	}
	s := &fileServer{name: name, listener: os.NewFile(uintptr(socket), name), file: file, user: user, stopped: make(chan struct{})}
	go s.run()
	return s, nil
}

// run reports no failure: the process that is left without the file does.
func (s *fileServer) run() {
	defer close(s.stopped)
	rights := unix.UnixRights(int(s.file.Fd()))
	for {
		var connection int
		err := whenReadable(s.listener, func(listener int) (err error) {
			connection, _, err = unix.Accept4(listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			return err
		})
		if err != nil {
			return
		}
		if checkUser(connection, s.user) == nil {
			_ = unix.Sendmsg(connection, []byte{0}, rights, nil, unix.MSG_NOSIGNAL)
		}
		_ = unix.Close(connection)
	}
}

func (s *fileServer) close() error {
	err := s.listener.Close()
	<-s.stopped
	return errors.Join(err, s.file.Close())
}

// whenReadable repeats a call on a socket until it no longer has to wait, or the socket is closed or past its deadline.
func whenReadable(socket *os.File, call func(descriptor int) error) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	var outcome error
	if err := raw.Read(func(descriptor uintptr) bool {
		outcome = call(int(descriptor))
		return !errors.Is(outcome, unix.EAGAIN)
	}); err != nil {
		return err
	}
	return outcome
}

func checkUser(socket, user int) error {
	other, err := unix.GetsockoptUcred(socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return os.NewSyscallError("getsockopt", err)
	}
	if int(other.Uid) != user {
		return fmt.Errorf("its process has the user id %d and this one %d, but they must be the same", other.Uid, user)
	}
	return nil
}

// fetchFile gets the file of a fileServer that runs as a user.
func fetchFile(name string, user int, timeout time.Duration) (*os.File, error) {
	descriptor, err := newSocket()
	if err != nil {
		return nil, err
	}
	deadline := time.Now().Add(timeout)
	err = connect(descriptor, name, deadline)
	if err == nil {
		err = checkUser(descriptor, user)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(descriptor))
	}
	socket := os.NewFile(uintptr(descriptor), name)
	defer func() { _ = socket.Close() }() // nothing was written
	if err := socket.SetReadDeadline(deadline); err != nil {
		return nil, err
	}
	return receiveFile(socket)
}

func connect(socket int, name string, deadline time.Time) error {
	for {
		err := unix.Connect(socket, &unix.SockaddrUnix{Name: name})
		switch {
		case errors.Is(err, unix.ECONNREFUSED):
			return fmt.Errorf("%w; ranks must run in the same network namespace", err)
		case !errors.Is(err, unix.EAGAIN) || time.Now().After(deadline): // EAGAIN: the listener's queue is full
			return os.NewSyscallError("connect", err)
		}
		time.Sleep(retryPause)
	}
}

func receiveFile(socket *os.File) (*os.File, error) {
	control, controlBytes := make([]byte, unix.CmsgSpace(4)), 0
	if err := whenReadable(socket, func(descriptor int) (err error) {
		_, controlBytes, _, _, err = unix.Recvmsg(descriptor, make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
		return err
	}); err != nil {
		return nil, err
	}
	if messages, err := unix.ParseSocketControlMessage(control[:controlBytes]); err == nil && len(messages) > 0 {
		if descriptors, err := unix.ParseUnixRights(&messages[0]); err == nil && len(descriptors) > 0 {
			return os.NewFile(uintptr(descriptors[0]), "a peer's memory"), nil
		}
	}
	return nil, errors.New("no descriptor came: its process refused or has ended, or this one has too many open files")
}
